"""Reads nvidia-smi's reports: its screen, the text of `-q`, and the XML of `-q -x`."""
