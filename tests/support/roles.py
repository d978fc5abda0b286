"""Postgres logins. Roles belong to the server, which tests share, so each gets a name of its own."""

import uuid

import psycopg
from psycopg import sql


def new_name():
    return f"role_{uuid.uuid4().hex}"


def execute(url, statement, *names):
    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(sql.SQL(statement).format(*map(sql.Identifier, names)))
        return cursor.fetchall() if cursor.description else None


def new_login(url, member_of=None):
    """The same database's URL, as a new user."""
    user = new_name()
    execute(url, "CREATE ROLE {} LOGIN", user)
    if member_of:
        execute(url, "GRANT {} TO {}", member_of, user)
    return url.replace("//postgres@", f"//{user}@")
