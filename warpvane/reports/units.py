"""Reads the unit off the end of the name of a metric, a baseline or an incident's fact."""

from schemas.metrics import UNITS

# No metric has the last two. `s` must come after `mib_s`.
_ENDINGS = UNITS | {"mib_per_hour": "MiB/h", "s": "s"}


def split_unit(name: str) -> tuple[str, str]:
    """The name without its ending, and the unit, which is empty for a count.

    >>> [split_unit(each) for each in ("pcie_tx_mib_s", "idle_s", "nvlinks_up")]
    [('pcie_tx', 'MiB/s'), ('idle', 's'), ('nvlinks_up', '')]
    """
    for ending, unit in _ENDINGS.items():
        if name.endswith(f"_{ending}"):
            return name.removesuffix(f"_{ending}"), unit
    return name, ""
