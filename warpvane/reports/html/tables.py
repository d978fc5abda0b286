"""What a table holds. The `table` macro lays it out."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

# By heading. An empty cell is None or "".
Row = Mapping[str, object]


class Table(NamedTuple):
    rows: Sequence[Row]
    # How many more there was no room for.
    left_out: int = 0
    total: Row | None = None

    @property
    def headings(self) -> list[str]:
        """Those of the columns that have something in them."""
        return [name for name in self.rows[0] if any(row[name] not in (None, "") for row in self.rows)]
