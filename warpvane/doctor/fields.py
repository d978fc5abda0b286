"""Checks that an exporter gives what the detectors read."""

from collections.abc import Iterable, Iterator

from warpvane.doctor.findings import Finding, ok
from warpvane.doctor.scope import Scope
from warpvane.reports.exported_fields import Exported
from warpvane.reports.missing_fields import find_missing

_ADD = (
    "add these lines to dcgm-exporter's counter file, and restart it. "
    "If one is there already, the driver doesn't give that field, or a scrape rule drops it"
)
_COLLECT = "run `warpvane collect` on the nodes, without --dcgm-url"


def check_fields(scope: Scope, cluster: str, gpus: Iterable[Exported], where: str = "") -> Iterator[Finding]:
    missing, check = find_missing(cluster, gpus, scope.settings.detection), f"fields{where}"
    if not missing.gpus:
        return
    if not missing.gaps:
        yield ok(check, f"the exporter{where} gives all that the detectors can read of these GPUs")
    elif missing.is_for_any_exporter:
        fix = _ADD if missing.lines else _COLLECT
        detail = f"the exporter{where} lacks fields that detectors read"
        yield Finding(check, "warning", detail, fix, tuple(missing.sentences()), missing.lines)
    else:
        detail = f"the exporter{where} lacks only fields that take a recent DCGM and driver"
        yield Finding(check, "ok", detail, _ADD, tuple(missing.sentences()), missing.lines)
