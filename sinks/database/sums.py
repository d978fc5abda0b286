"""Adds amounts to the rows of the ledger and of goodput, which a large cluster has by the thousand."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import msgspec
from sqlalchemy import Column, Connection, Table, Text, bindparam, cast, func, literal_column, select, update
from sqlalchemy.dialects.postgresql import JSONB
from sqlalchemy.sql.expression import Executable

from sinks.database.connection import SUMS_LOCK, Database

# A row's period, cluster and key, which are its primary key.
RowId = tuple[Any, str, str]
Row = dict[str, Any]

_LOCK_CLUSTER = select(func.pg_advisory_xact_lock(SUMS_LOCK, func.hashtext(bindparam("cluster", type_=Text))))


class SumsTable:
    """A table whose `amounts` are added up. Its `renewed` columns are replaced, and the rest stay."""

    def __init__(self, table: Table, amounts: Sequence[str], renewed: Sequence[str] = ()) -> None:
        self._table, self._amounts, self._renewed = table, amounts, renewed
        self._given = [*table.primary_key.columns.keys(), *amounts]

    def add(
        self,
        database: Database,
        connection: Connection,
        sums: Mapping[RowId, Sequence[int | None]],
        describe: Callable[[RowId], Row],
        **renewed: Any,
    ) -> None:
        """For one cluster. Most rows exist already, so `describe` is asked for the other columns of few."""
        new = list(sums)
        if new and not database.is_sqlite:
            # A worker and a repricing take turns, or each could hold a row that the other waits for.
            connection.execute(_LOCK_CLUSTER, {"cluster": new[0][1]})
            document = msgspec.json.encode([(*id, *amounts) for id, amounts in sums.items()]).decode()
            found = set(connection.scalar(self._add_to_stored, {"document": document, **renewed}) or ())
            new = [id for place, id in enumerate(new, 1) if place not in found]
        given = ((id, zip(self._given, (*id, *sums[id]), strict=True)) for id in sorted(new))
        self.add_rows(database, connection, (describe(id) | dict(own) | renewed for id, own in given))

    def add_rows(self, database: Database, connection: Connection, found: Iterable[Row]) -> None:
        """Takes whole rows over, and drops the keys that the table has no column for."""
        if rows := list(found):
            for name in rows[0].keys() - self._table.c.keys():
                for row in rows:
                    del row[name]
            database.upsert(connection, self._table, rows, self._merge)

    def _merge(self, old: Column[Any], new: Any) -> Any:
        if old.name in self._amounts:
            return func.coalesce(old + new, old, new) if old.nullable else old + new
        return new if old.name in self._renewed else old

    @cached_property
    def _add_to_stored(self) -> Executable:
        """Returns the places in the document of the rows that it found."""
        table = self._table
        document = cast(bindparam("document", type_=Text), JSONB)
        rows = (
            func.jsonb_array_elements(document)
            .table_valued("cells", with_ordinality="place")
            .render_derived()
        )
        # The whole key comes from the document, so that Postgres looks each row up. Given a new hour
        # as a constant, it would expect one row there, and compare thousands with the whole document.
        cells = {
            name: cast(rows.c.cells.op("->>")(literal_column(str(place))), table.c[name].type)
            for place, name in enumerate(self._given)
        }
        added = (
            update(table)
            .where(*(column == cells[column.name] for column in table.primary_key))
            .values({name: self._merge(table.c[name], cells[name]) for name in self._amounts})
            .values({name: bindparam(name, type_=table.c[name].type) for name in self._renewed})
            .returning(rows.c.place)
            .cte()
        )
        return select(func.array_agg(added.c.place))
