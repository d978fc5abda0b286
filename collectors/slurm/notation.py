"""Slurm's notations for lists of hosts, ranges of numbers and amounts of resources."""

import re
from functools import lru_cache
from itertools import islice, product

_MAX_HOSTS = 100_000
_RANGE = re.compile(r"(\d{1,10})(?:-(\d{1,10}))?(?::([1-9]\d{0,9}))?")
# gpu:2, gres:gpu:h100:2, gres/gpu:h100=2 and plain gres:gpu have all been used.
_GPUS = re.compile(r"(?:gres[:/])?gpu(?::(?!\d+$)([^:=]+))?(?:[:=](\d{1,9}))?")
_INDEXES = re.compile(r"(?:^|,)gpu(?=[:(])[^,]*?\(IDX:([\d,-]+)\)")
_MAX_INDEXES = 1024
_MEMORY = re.compile(r"(?:^|,)mem=(\d{1,15}(?:\.\d+)?)([KMGTP]?)")
_CPUS = re.compile(r"(?:^|,)cpu=(\d{1,9})")


def ranges(text: str) -> list[range]:
    """
    >>> [list(each) for each in ranges("0-4:2,7")]
    [[0, 2, 4], [7]]
    """
    found = filter(None, map(_RANGE.fullmatch, text.split(",")))
    return [range(int(each[1]), int(each[2] or each[1]) + 1, int(each[3] or 1)) for each in found]


def hosts(text: str) -> list[str]:
    """
    >>> hosts("gpu-[08-10,12],r[1-2]n3")
    ['gpu-08', 'gpu-09', 'gpu-10', 'gpu-12', 'r1n3', 'r2n3']
    """
    found: list[str] = []
    for pattern in re.findall(r"(?:[^,\[]|\[[^\]]*\])+", text):
        pieces = re.split(r"\[([^\]]*)\]", pattern)
        choices = [_padded(each) if place % 2 else [each] for place, each in enumerate(pieces)]
        found += map("".join, islice(product(*choices), _MAX_HOSTS - len(found)))
    return found


def _padded(text: str) -> list[str]:
    numbers = (
        str(value).zfill(len(part.partition("-")[0]))
        for part in text.split(",")
        for own in ranges(part)
        for value in own
    )
    return list(islice(numbers, _MAX_HOSTS))


@lru_cache(1024)
def gpus_by_type(text: str) -> tuple[tuple[str, int], ...]:
    """
    >>> gpus_by_type("gpu:h100:4(S:0,1),shard:8,gres/gpu=2")
    (('h100', 4), ('', 2))
    """
    found = filter(None, map(_GPUS.fullmatch, re.split("[,;]", re.sub(r"\([^)]*\)", "", text))))
    return tuple((each[1] or "", int(each[2] or 1)) for each in found)


def gpu_indexes(detail: str) -> tuple[int, ...]:
    """
    >>> gpu_indexes("gpu:a100:3(IDX:0,2-3),nic:1(IDX:1)")
    (0, 2, 3)
    """
    indexes = (index for listed in _INDEXES.findall(detail) for own in ranges(listed) for index in own)
    return tuple(islice(indexes, _MAX_INDEXES))


def host_resources(tres: str, parts: int) -> dict[str, float]:
    """The CPUs and bytes of memory of one of so many equal parts.

    >>> host_resources("cpu=8,mem=2K,node=2", 2)
    {'cpu': 4.0, 'memory': 1024.0}
    """
    found = {}
    if cpus := _CPUS.search(tres):
        found["cpu"] = int(cpus[1]) / parts
    if memory := _MEMORY.search(tres):
        found["memory"] = float(memory[1]) * 1024 ** "_KMGTP".index(memory[2] or "M") / parts
    return found
