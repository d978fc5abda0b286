"""The tables as the newest migration leaves them. A test keeps the two in step."""

from sinks.tables.alerts import channels as channels
from sinks.tables.alerts import conversations as conversations
from sinks.tables.alerts import deliveries as deliveries
from sinks.tables.alerts import outbox as outbox
from sinks.tables.alerts import silences as silences
from sinks.tables.base import metadata as metadata
from sinks.tables.cost import adjustments as adjustments
from sinks.tables.cost import ledger as ledger
from sinks.tables.cost import ledger_cursors as ledger_cursors
from sinks.tables.cost import ledger_days as ledger_days
from sinks.tables.cost import ledger_months as ledger_months
from sinks.tables.cost import ledger_pools as ledger_pools
from sinks.tables.cost import pool_changes as pool_changes
from sinks.tables.cost import settled_lines as settled_lines
from sinks.tables.cost import settlements as settlements
from sinks.tables.fleet import baselines as baselines
from sinks.tables.fleet import clusters as clusters
from sinks.tables.fleet import dead_letters as dead_letters
from sinks.tables.fleet import fleet_objects as fleet_objects
from sinks.tables.fleet import fleet_use as fleet_use
from sinks.tables.fleet import gpu_placements as gpu_placements
from sinks.tables.fleet import incident_gpus as incident_gpus
from sinks.tables.fleet import incidents as incidents
from sinks.tables.fleet import metric_history as metric_history
from sinks.tables.fleet import snapshots as snapshots
from sinks.tables.reclaim import reclaim_log as reclaim_log
