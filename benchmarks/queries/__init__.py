"""How long the documented queries, the commands and the routes take after a year of data."""
