"""`warpvane` with a store that takes anyone's commit, to show that the check can fail."""

from sinks.database import store, tables
from sinks.database.store import SqlStore
from warpvane.cli import main

if __name__ == "__main__":
    SqlStore._is_ours = staticmethod(lambda commit: tables.clusters.c.name == commit.cluster)
    SqlStore._are_accounts_ours = staticmethod(SqlStore._is_ours)
    store.count_commit = lambda *_: True
    main()
