"""Picks this node's GPUs out of an exporter page that has other hosts' GPUs too."""

from collections import defaultdict

from collectors.gpus.dcgm_labels import as_served, host_names, scrape_target
from collectors.gpus.dcgm_page import Line
from schemas.text import listed

_FIX = "point collect.dcgm_url at this node's own dcgm-exporter"


class OwnHost:
    """An exporter's own page is believed whatever it calls the host, which is often its pod's name."""

    def __init__(self, node: str) -> None:
        self._node = node
        self._first_gpus: set[str] = set()
        self._has_seen_others = False

    def select(self, lines: list[Line]) -> list[Line]:
        """Raises ValueError where none of the page's GPUs is surely this node's."""
        if not lines:
            return []
        gpus = {series.gpu for series, _ in lines}
        self._first_gpus = self._first_gpus or gpus
        # Only a scrape adds a target. Wholly other GPUs mean a Service that has turned to another node.
        is_scraped = any(scrape_target(series.labels) for series, _ in lines)
        self._has_seen_others |= is_scraped or _has_several_hosts(lines) or gpus.isdisjoint(self._first_gpus)
        if not self._has_seen_others:
            return lines
        names = {name for series, _ in lines for name in host_names(series.labels)}
        ours = names & {self._node} or {name for name in names if _is_same_host(name, self._node)}
        own = [line for line in lines if not ours.isdisjoint(host_names(line.series.labels))]
        if not own:
            others = listed(sorted({as_served(series.labels)[0] or "no name" for series, _ in lines}))
            raise ValueError(f"it serves other hosts ({others}), and none is called {self._node}; {_FIX}")
        if _share_an_index(own):
            raise ValueError(f"it serves several hosts that are called {self._node}; {_FIX}")
        return [Line(series._replace(labels=as_served(series.labels)[1]), value) for series, value in own]


def _has_several_hosts(lines: list[Line]) -> bool:
    names = {series.labels.get("Hostname") or series.labels.get("hostname") for series, _ in lines}
    return len(names - {None}) > 1 or _share_an_index(lines)


def _share_an_index(lines: list[Line]) -> bool:
    by_index: dict[str | None, set[str]] = defaultdict(set)
    for series, _ in lines:
        if series.gpu.startswith("GPU-"):
            by_index[series.labels.get("gpu")].add(series.gpu)
    return any(len(gpus) > 1 for index, gpus in by_index.items() if index)


def _is_same_host(one: str, other: str) -> bool:
    """One may lack the domain. Two domains that differ are two hosts."""
    short, full = sorted((one.lower(), other.lower()), key=len)
    return not short.isdecimal() and short in (full, full.partition(".")[0])
