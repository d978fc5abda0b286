"""CSV files and other tables, whatever their columns are called."""
