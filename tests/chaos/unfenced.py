"""`warpvane` with a store that takes anyone's commit, to show that the check can fail."""

from sinks.database import store, tables
from warpvane.cli import main

if __name__ == "__main__":
    store._FENCE = store._UPDATE.values(store._PROGRESS).returning(tables.clusters.c.live)
    store._STILL_OWNED = tables.clusters.select().with_only_columns(tables.clusters.c.name)
    store.count_commit = lambda *_: True
    main()
