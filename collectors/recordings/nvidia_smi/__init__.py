"""What nvidia-smi prints for people: its screen, and the text of `-q`."""
