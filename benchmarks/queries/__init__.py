"""How long the documented queries take on a database that has grown for a year."""
