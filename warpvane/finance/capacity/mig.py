"""The MIG profiles of each card that are smaller than the whole of it.

From the tables in NVIDIA's MIG User Guide; the GB200's are from the GPU Operator's default MIG settings.
"""

import re
from typing import NamedTuple


class Profile(NamedTuple):
    name: str
    compute_share: float
    memory_share: float
    usable_mib: float

    @property
    def share(self) -> float:
        """What it takes from the card, since nobody else can use compute that has no memory left."""
        return max(self.compute_share, self.memory_share)


def _profile(slices: int, of: int, memory_share: float, named_gb: int) -> Profile:
    # Names round up: `nvidia-smi mig -lgip` gives a 1g.18gb 16.0 GiB, and a 2g.35gb 32.5.
    usable_gib = named_gb - min(0.12 * named_gb, 3)
    return Profile(f"{slices}g.{named_gb}gb", slices / of, memory_share, 1024 * usable_gib)


def _sevenths(eighth_gb: int, quarter_gb: int, half_gb: int) -> tuple[Profile, ...]:
    return (
        _profile(1, 7, 1 / 8, eighth_gb),
        *(_profile(slices, 7, 1 / 4, quarter_gb) for slices in (1, 2)),
        *(_profile(slices, 7, 1 / 2, half_gb) for slices in (3, 4)),
    )


def _quarters(quarter_gb: int) -> tuple[Profile, ...]:
    return _profile(1, 4, 1 / 4, quarter_gb), _profile(2, 4, 1 / 2, 2 * quarter_gb)


class _Card(NamedTuple):
    pattern: str
    # What the driver reports of it, since one name comes in several sizes.
    from_gib: float
    to_gib: float
    profiles: tuple[Profile, ...]


_CARDS = (
    _Card("A30", 22, 25, _quarters(6)),
    _Card("A100", 38, 41, _sevenths(5, 10, 20)),
    _Card("A100|H100", 78, 81, _sevenths(10, 20, 40)),
    _Card("H100", 92, 94, _sevenths(12, 24, 47)),
    _Card("H100|GH200", 94, 97, _sevenths(12, 24, 48)),
    _Card("H200", 138, 142, _sevenths(18, 35, 71)),
    _Card("B200", 177, 181, _sevenths(23, 45, 90)),
    _Card("GB200", 183, 187, _sevenths(23, 47, 93)),
    _Card("RTX PRO 6000 BLACKWELL", 93, 97, _quarters(24)),
)


def profiles_of(model: str, card_mib: float) -> tuple[Profile, ...]:
    """Smallest first. None for a card that has no MIG, or isn't known here."""
    name = re.sub("[-_]", " ", model.upper())
    for card in _CARDS:
        if re.search(rf"\b({card.pattern})\b", name) and card.from_gib <= card_mib / 1024 < card.to_gib:
            return card.profiles
    return ()
