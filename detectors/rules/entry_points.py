"""Finds a detector that an installed package offers."""

from functools import cache
from importlib.metadata import entry_points

from detectors.rules.interface import CustomDetector
from schemas.text import listed

GROUP = "warpvane.detectors"


@cache
def load_detector(name: str) -> type[CustomDetector]:
    """Raises ValueError. Only a package that a rule names is ever imported."""
    offered = entry_points(group=GROUP)
    if name not in offered.names:
        others = f", which has {listed(sorted(offered.names), 8)}" if offered else ""
        raise ValueError(f"{name[:80]!r} is not in the entry point group {GROUP}{others}")
    try:
        found = offered[name].load()
    except Exception as error:
        raise ValueError(
            f"{offered[name].value} can't be imported: {type(error).__name__}: {error}"
        ) from None
    if not (isinstance(found, type) and issubclass(found, CustomDetector)):
        raise ValueError(f"{offered[name].value} is no subclass of warpvane.plugin.CustomDetector")
    return found
