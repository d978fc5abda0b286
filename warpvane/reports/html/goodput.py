"""How much of the held time did useful work, by cause and by workload."""

from fractions import Fraction
from typing import NamedTuple

from schemas.goodput import CAUSE_NAMES, Cause, GoodputLine
from schemas.ledger import to_cents
from schemas.text import qualified
from sinks.ledger.prices import money
from warpvane.finance.cost.lost_time import losses_in_cents, percent
from warpvane.finance.cost.statement import apportion
from warpvane.reports.goodput import GoodputDetails
from warpvane.reports.html.cost import MAX_WORKLOADS
from warpvane.reports.html.tables import Row, Table
from warpvane.reports.html.wording import hours

_MEANINGS: dict[Cause, str] = {
    "start_up": "From getting its GPUs, or restarting, to its first steady work",
    "idle": "Doing nothing, or waiting at a barrier as in a checkpoint",
    "hang": "From the onset of a hang, whatever utilisation read",
    "slowdown": "The pace lost to throttling, a straggler or a fall in load",
    "hardware": "Stopped by a fault of a GPU, a driver or a node",
    "redone": "Work since the last likely checkpoint of a run that failed",
}


class GoodputSection(NamedTuple):
    percent: str
    parts: Table
    by_workload: Table | None


def _parts(total: GoodputDetails) -> Table:
    losses = losses_in_cents(total)
    parts = [("Useful", total.useful_gpu_hours, None, "Computing, with nothing known to be wrong")] + [
        (CAUSE_NAMES[each], total.lost_gpu_hours_by_cause[each], money(own, total.currency), _MEANINGS[each])
        for each, own in losses.items()
    ]
    exact = [Fraction(each[1]) for each in parts]
    shares_pct = apportion(100, [100 * each / (sum(exact) or 1) for each in exact])
    rows: list[Row] = [
        {"Time": name, "Share": f"{pct}%", "GPU-hours": hours(gpu_hours), "Cost": cost, "What it is": meaning}
        for (name, gpu_hours, cost, meaning), pct in zip(parts, shares_pct, strict=True)
    ]
    if gpu_hours := total.unmeasured_gpu_hours:
        meaning = "With no reading, so neither useful nor lost"
        rows.append(
            {
                "Time": "Unmeasured",
                "Share": None,
                "GPU-hours": hours(gpu_hours),
                "Cost": None,
                "What it is": meaning,
            }
        )
    return Table(rows)


def _row(line: GoodputLine, causes: list[Cause]) -> Row:
    losses = losses_in_cents(line)
    return {
        "Workload": qualified(line.group["namespace"], line.group["workload"]) or "(no workload)",
        "Goodput": percent(line.goodput),
        "GPU-hours": hours(line.held_gpu_hours),
        "Lost": money(to_cents(line.lost_usd), line.currency),
        **{
            CAUSE_NAMES[each]: money(losses[each], line.currency) if losses.get(each) else None
            for each in causes
        },
    }


def goodput_section(total: GoodputDetails) -> GoodputSection | None:
    if total.goodput is None:
        return None
    lines, causes, by_workload = total.by_workload, list(losses_in_cents(total)), None
    if any(line.group["workload"] for line in lines):
        by_workload = Table(
            [_row(line, causes) for line in lines[:MAX_WORKLOADS]], len(lines[MAX_WORKLOADS:])
        )
    return GoodputSection(percent(total.goodput), _parts(total), by_workload)
