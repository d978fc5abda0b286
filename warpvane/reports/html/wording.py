"""How the page spells names and figures."""

from schemas.incidents import PricedIncident

_SPELLINGS = {"gpu": "GPU", "gpus": "GPUs", "xid": "Xid", "sm": "SM", "oom": "OOM", "pcie": "PCIe"}
_SPELLINGS |= {"nvlink": "NVLink", "dram": "DRAM", "ecc": "ECC", "utilization": "utilisation"}


def in_words(key: str) -> str:
    """As the dashboard spells a kind or a fact."""
    words = " ".join(_SPELLINGS.get(word, word) for word in key.split("_"))
    return words[:1].upper() + words[1:]


def anchor(incident: PricedIncident) -> str:
    return f"incident-{incident.id}"


def hours(gpu_hours: float) -> str:
    """A few minutes would otherwise read 0.0."""
    return f"{gpu_hours:,.{1 if gpu_hours >= 100 else 2 if gpu_hours >= 1 else 3}f}"
