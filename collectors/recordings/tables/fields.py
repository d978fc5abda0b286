"""What a table's column can hold, and the names that NVIDIA's own tools give it."""

import re
from typing import NamedTuple

from schemas.metrics import BY_DCGM_FIELD, SOURCE_FIELDS

IDENTITY = ("host", "index", "uuid", "pci", "model")
OWNER = ("workload", "namespace", "team", "class")
TIMES = ("time", "date", "time_of_day", "elapsed_ms")

# `nvidia-smi --query-gpu`'s names. Where a file has several for one field, the earlier name here wins.
_QUERY_NAMES = {
    "time": "timestamp",
    "host": "hostname",
    "index": "index",
    "uuid": "uuid gpu_uuid",
    "pci": "pci.bus_id gpu_bus_id",
    "model": "name gpu_name",
    "workload": "workload",
    "namespace": "namespace",
    "team": "team",
    "class": "workload_class class",
    **{name: each.smi for name, each in SOURCE_FIELDS.items() if each.smi},
}
# `nvidia-smi dmon`'s. In any other table `sm`, `mem` or `pci` would mean something else.
DMON_NAMES = {
    "date": "time",
    "time": "time",
    "gpu": "index",
    **{title: name for name, each in SOURCE_FIELDS.items() for title in each.smi_dmon.split()},
    **dict.fromkeys(("jpg", "ofa", "bar1", "ccpm", "smocc", "intutil"), ""),
}
_BY_DCGMI_DMON_NAME = {each.dcgmi_dmon: each for each in SOURCE_FIELDS.values() if each.dcgmi_dmon}
_DCGM_PREFIX = re.compile("DCGM_FI_(?:DEV|PROF)_")


class Meaning(NamedTuple):
    """Of several columns for one field, the lowest `rank` is read. An empty `unit` is the field's own."""

    field: str
    unit: str = ""
    rank: int = 0
    home_made: bool = False


def column_name(field: str) -> str:
    """nvidia-smi's name for a field, where it has one."""
    return _QUERY_NAMES.get(field, field).split()[0]


def _key(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower())


_BY_KEY = {
    _key(name): (name, field, rank)
    for field, names in (*((field, field) for field in SOURCE_FIELDS), *_QUERY_NAMES.items())
    for rank, name in enumerate(names.split())
}


def look_up(name: str) -> Meaning | None:
    """A name of nvidia-smi's, DCGM's or our own. One that is punctuated otherwise may have another unit."""
    prefix = _DCGM_PREFIX.match(upper := name.upper())
    if metric := BY_DCGM_FIELD.get(upper[prefix.end() :]) if prefix else _BY_DCGMI_DMON_NAME.get(upper):
        return Meaning(metric.name, metric.dcgm_unit)
    if known := _BY_KEY.get(_key(name)):
        spelling, field, rank = known
        return Meaning(field, "", rank, spelling != name.lower())
    return None
