"""The database: connections, tables, migrations, views and retention."""
