"""Alembic's entry point. `Database.migrate` supplies the connection and owns its transaction."""

from alembic import context

from sinks.database.connection import VERSION_TABLE

context.configure(connection=context.config.attributes["connection"], version_table=VERSION_TABLE)
context.run_migrations()
