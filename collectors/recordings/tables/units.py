"""The units that people write, and what a column of bare numbers is most likely in."""

from statistics import median
from typing import NamedTuple

from schemas.metrics import unit_ending

_MIB = 1 << 20


class Unit(NamedTuple):
    """`kind` is the suffix of the fields that can have it."""

    name: str
    kind: str
    scale: float = 1
    offset: float = 0


# GPU tools write MB and GB for the binary units.
_SIZES = {
    Unit("B", "mib", 1 / _MIB): "b byte bytes",
    Unit("KiB", "mib", 1 / 1024): "kib kb",
    Unit("MiB", "mib"): "mib mb megabytes",
    Unit("GiB", "mib", 1024): "gib gb gigabytes",
}
_SPELLINGS = {
    **_SIZES,
    **{
        Unit(f"{size.name}/s", "mib_s", size.scale): " ".join(
            name + per
            for name in names.split()
            for per in ("/s", "ps", "/sec", "s" if len(name) == 2 else "/s")
        )
        for size, names in _SIZES.items()
    },
    Unit("%", "pct"): "% pct percent percentage perc gpm:%",
    Unit("ratio", "pct", 100): "ratio frac fraction",
    Unit("°C", "c"): "c °c ºc ℃ \ufffdc degc celsius",
    Unit("°F", "c", 1 / 1.8, -32 / 1.8): "f °f degf fahrenheit",
    Unit("W", "w"): "w watt watts",
    Unit("mW", "w", 1e-3): "mw milliwatts",
    Unit("kW", "w", 1e3): "kw",
    Unit("MHz", "mhz"): "mhz",
    Unit("GHz", "mhz", 1e3): "ghz",
    Unit("Hz", "mhz", 1e-6): "hz",
    Unit("J", "j"): "j joules",
    Unit("mJ", "j", 1e-3): "mj millijoules",
    Unit("Wh", "j", 3600): "wh",
    Unit("s", "ms", 1e3): "s sec secs second seconds",
    Unit("ms", "ms"): "ms millis milliseconds",
    Unit("µs", "ms", 1e-3): "us",
    Unit("ns", "ms", 1e-6): "ns",
    Unit("min", "ms", 60e3): "minutes mins",
    Unit("h", "ms", 3600e3): "hours",
}
UNITS = {name: unit for unit, names in _SPELLINGS.items() for name in (unit.name.lower(), *names.split())}


def unit_kind(field: str) -> str:
    """Empty for a count, a flag or a mask."""
    return "ms" if field.endswith("_ms") else unit_ending(field)


def guess_unit(kind: str, values: set[float]) -> Unit | None:
    """A unit other than the default, where the distinct readings can't be in the default one."""
    if not (positive := [value for value in values if value > 0]):
        return None
    middle, top, fractional = median(positive), max(positive), any(value % 1 for value in positive)
    likely = {
        "pct": {"ratio": top <= 1 and fractional},
        "mib": {"b": middle > 4e6, "gib": top <= 300 and fractional},
        "w": {"mw": middle > 5000},
        "mhz": {"hz": middle > 1e7, "ghz": top < 10 and fractional},
    }
    return next((UNITS[name] for name, fits in likely.get(kind, {}).items() if fits), None)
