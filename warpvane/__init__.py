"""The application: the command line, its settings and the simulator."""
