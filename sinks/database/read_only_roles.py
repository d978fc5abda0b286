"""Postgres roles that may read the views and nothing else."""

from sqlalchemy import Connection, text
from sqlalchemy.exc import DBAPIError

from schemas.errors import UserError
from schemas.text import listed
from sinks.database import tables
from sinks.database.views import VIEW_NAMES

# Postgres would silently shorten a longer name.
_MAX_NAME_BYTES = 63
_NOT_ALLOWED = "42501"
# The second is what the loser of a race gets, since locks are per database and roles per server.
_EXISTS_ALREADY = "42710", "23505"

# By view, the roles that may read it, quoted for SQL.
Grants = dict[str, set[str]]


def read_grants(connection: Connection) -> Grants:
    query = """
        SELECT c.relname,
            CASE a.grantee WHEN 0 THEN 'PUBLIC' ELSE CAST(CAST(a.grantee AS regrole) AS text) END
        FROM unnest(CAST(:views AS text[])) AS name JOIN pg_class c ON c.oid = to_regclass(name)
        LEFT JOIN aclexplode(c.relacl) a ON a.privilege_type = 'SELECT' AND a.grantee <> c.relowner
    """
    grants: Grants = {}
    for view, role in connection.execute(text(query), {"views": list(VIEW_NAMES)}):
        grants.setdefault(view, set()).update([role] if role else [])
    return grants


def restore_grants(connection: Connection, before: Grants) -> None:
    """A view that was made anew gets its readers back, and a new one gets those who could read all."""
    of_all = set.intersection(*before.values()) if before else set()
    now = read_grants(connection)
    for view in VIEW_NAMES:
        for role in sorted(before.get(view, of_all) - now[view]):
            _run(connection, f"GRANT SELECT ON {view} TO {role}")


def add_reader(connection: Connection, role: str) -> bool:
    """Returns whether the role had to be created. The caller rolls back on an error."""
    if not (0 < len(role.encode(errors="replace")) <= _MAX_NAME_BYTES and role.isprintable()):
        raise UserError(f"a role's name must be 1 to {_MAX_NAME_BYTES} bytes of printable text")
    if role.lower() in ("public", "none") or role.startswith("pg_"):
        raise UserError(f"Postgres reserves the name {role!r}; choose another for the reader")
    quoted = connection.scalar(text("SELECT quote_ident(:role)"), {"role": role})
    exists = connection.scalar(text("SELECT 1 FROM pg_roles WHERE rolname = :role"), {"role": role})
    created = not exists and _create(connection, quoted)
    _refuse_wider_rights(connection, role)
    database, schema = connection.execute(
        text("""
            SELECT quote_ident(current_database()), CAST(CAST(relnamespace AS regnamespace) AS text)
            FROM pg_class WHERE oid = to_regclass(:view)
        """),
        {"view": VIEW_NAMES[0]},
    ).one()
    needs = {
        f"CONNECT ON DATABASE {database}": "has_database_privilege(:role, current_database(), 'CONNECT')",
        f"USAGE ON SCHEMA {schema}": "has_schema_privilege(:role, to_regnamespace(:schema), 'USAGE')",
        **{f"SELECT ON {view}": f"has_table_privilege(:role, '{view}', 'SELECT')" for view in VIEW_NAMES},
    }
    for right, check in needs.items():
        # What everyone has, as with CONNECT by default, may not be ours to grant.
        granted = text(f"SELECT {check}"), {"role": role, "schema": schema}
        if right.startswith("SELECT") or not connection.scalar(*granted):
            _run(connection, f"GRANT {right} TO {quoted}")
        # A grant that we may not make can be a mere warning.
        if not connection.scalar(*granted):
            raise UserError(f"we may not grant this; have its owner run: GRANT {right} TO {quoted}")
    return created


def _create(connection: Connection, quoted: str) -> bool:
    statement = f"CREATE ROLE {quoted} NOLOGIN"
    try:
        with connection.begin_nested():
            _run(connection, statement)
    except DBAPIError as error:
        state = getattr(error.orig, "sqlstate", None)
        if state == _NOT_ALLOWED:
            raise UserError(
                f"role {quoted} doesn't exist, and we may not create roles; have an administrator run "
                f"`{statement}`, and then run this again"
            ) from None
        if state not in _EXISTS_ALREADY:
            raise
        return False
    return True


def _refuse_wider_rights(connection: Connection, role: str) -> None:
    query = """
        SELECT name FROM unnest(CAST(:tables AS text[])) AS name
        WHERE has_table_privilege(:role, name, 'DELETE, TRUNCATE')
            OR has_any_column_privilege(:role, name, 'SELECT, INSERT, UPDATE')
    """
    reached = connection.scalars(text(query), {"role": role, "tables": sorted(tables.metadata.tables)}).all()
    if reached:
        raise UserError(
            f"role {role!r} has rights on the tables {listed(reached, 3)}, so it would not be a reader "
            "of the views alone; revoke those, or name another role"
        )


def _run(connection: Connection, statement: str) -> None:
    """A quoted name may hold a colon or a percent sign, neither of which is then a parameter."""
    connection.exec_driver_sql(statement, execution_options={"no_parameters": True})
