"""Decides which node a file is about, where the file doesn't say."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from collectors.recordings.inputs import Input
from collectors.recordings.kernel_logs.reader import KernelLog
from schemas.text import clean_name

UNNAMED_NODE = "local"


class Hosts:
    """Names the nodes of files with readings first. After `settle` it names the nodes of logs too."""

    def __init__(self, readings: Iterable[Input], node: str | None, warn: Callable[[str], None]) -> None:
        self._node = node
        self._by_file: dict[Path, str] = {}
        # The nodes of each folder's readings, by their files' stems.
        self._by_folder: dict[Path, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
        groups = _same_gpus([each for each in readings if not each.names_host])
        if len(groups) > 1 and not node:
            warn("each file with no hostname column is taken as its own node; pass --node if they are one")
            for group, name in zip(groups, _names(groups), strict=True):
                for path in (each.file.path for each in group):
                    self._by_file[path] = name
                    self._by_folder[path.parent][_stem(path)].add(name)

    def of_readings(self, path: Path) -> str:
        """Empty where it is to be `only_node`."""
        return self._node or self._by_file.get(path, "")

    def settle(self, hosts: set[str], logs: Sequence[tuple[Input, KernelLog]]) -> None:
        """Files that name no host belong to the one host that the others name, if there is just one."""
        self._hosts = hosts
        self._by_short_name = {
            host.partition(".")[0]: host for host in sorted(hosts) if not host[:1].isdigit()
        }
        log_hosts = {self._as_readings_name(host) for _, log in logs for host in log.hosts}
        named = log_hosts if "" in hosts or not hosts else hosts
        self._only = self._node or (min(named) if len(named) == 1 else None)
        self._logs: dict[Path, str] = {}
        # One node has both a kernel log and Fabric Manager's.
        alike = max(Counter(log.is_the_kernels for _, log in logs).values(), default=0)
        if len(hosts) > 1 or (not hosts and alike > 1):
            names = _names([[each] for each, _ in logs])
            for (each, _), name in zip(logs, names, strict=True):
                self._logs[each.file.path] = self._beside(each.file.path) or self._as_readings_name(name)

    @property
    def only_node(self) -> str:
        return self._only or UNNAMED_NODE

    def of_log(self, log: KernelLog, host: str) -> str:
        if host := host or (min(log.hosts) if len(log.hosts) == 1 else ""):
            return self._as_readings_name(host)
        return self._only or self._logs.get(log.file.path, UNNAMED_NODE)

    def _as_readings_name(self, host: str) -> str:
        return host if host in self._hosts else self._by_short_name.get(host.partition(".")[0], host)

    def _beside(self, log: Path) -> str | None:
        """The node of the readings in the log's folder: those of the same name, or the only ones."""
        near = self._by_folder[log.parent]
        nodes = near.get(_stem(log)) or set().union(*near.values())
        return min(nodes) if len(nodes) == 1 else None


def _same_gpus(inputs: list[Input]) -> list[list[Input]]:
    groups: list[list[Input]] = []
    by_uuid: dict[str, list[Input]] = {}
    for each in inputs:
        if not (group := next(filter(None, map(by_uuid.get, each.uuids)), None)):
            groups.append(group := [])
        group.append(each)
        by_uuid |= dict.fromkeys(each.uuids, group)
    return groups


def _stem(path: Path) -> str:
    return Path(path.name.removesuffix(".gz")).stem


def _names(groups: list[list[Input]]) -> list[str]:
    """A file's name if no other has it, or else its folder's, or else its whole path."""
    paths = [group[0].file.path for group in groups]
    stems, folders = Counter(map(_stem, paths)), Counter(path.parent.name for path in paths)
    names = []
    for group, path in zip(groups, paths, strict=True):
        by_folder = group[0].in_folder and folders[path.parent.name] == 1 and path.parent.name
        by_stem = stems[_stem(path)] == 1 and (_stem(path) if group[0].in_folder else path.stem)
        names.append(clean_name((len(group) > 1 and by_folder) or by_stem or by_folder or str(path)))
    return names
