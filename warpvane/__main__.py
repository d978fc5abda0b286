from warpvane.cli import main

main()
