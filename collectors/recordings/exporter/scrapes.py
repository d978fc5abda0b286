"""Turns the exporters' series into the events that a collector on each node would have sent."""

from collections.abc import Iterable, Sequence

from collectors.recordings.exporter.histories import History
from collectors.recordings.exporter.scraped_node import Emit, ScrapedNode
from collectors.recordings.exporter.workloads import Workloads
from collectors.recordings.identity import HostIndex
from collectors.recordings.tables.rows import MAX_GPUS, MAX_ROWS, too_many_gpus, too_many_rows
from collectors.recordings.tables.unreadable_gpus import FAULTS, STOPPED
from schemas.cluster import Problem
from schemas.events import MAX_GPUS_PER_NODE, Timed

_UNLISTED = Problem("stopped", "Prometheus no longer has its series")


class Scrapes:
    def __init__(
        self,
        emit: Emit,
        hosts: HostIndex,
        gpu_model: str | None = None,
        is_endless: bool = False,
    ) -> None:
        """`gpu_model` is for GPUs that name none. An endless source has no limit of rows."""
        self._is_endless = is_endless
        self._stopped = _UNLISTED if is_endless else FAULTS[STOPPED]
        self._model_label = {"model": gpu_model} if gpu_model else {}
        self.hosts = hosts
        self.workloads = Workloads()
        # Kept apart, since a kernel log may have the same Xids.
        self.xids: list[Timed] = []
        self.has_xid_gauge = False
        self.rows = 0
        self._gpu_count = 0
        self.emit = emit
        self._nodes: dict[str, ScrapedNode] = {}

    def add(self, name: str, histories: Sequence[History], failed_ms: Iterable[int] = ()) -> None:
        """A node's histories must follow those added before. `failed_ms` is when its scrapes failed."""
        if name not in self._nodes:
            self._nodes[name] = ScrapedNode(name, self.workloads, self.emit, self.xids.append, self._stopped)
        node, own = self._nodes[name], {each.series.gpu for each in histories}
        self._gpu_count += len(own - node.gpus)
        node.gpus |= own
        if len(own) > MAX_GPUS_PER_NODE or self._gpu_count > MAX_GPUS:
            raise too_many_gpus()
        self.has_xid_gauge |= any(each.series.metric.startswith("xid") for each in histories)
        if self._model_label:
            histories = [
                each._replace(series=each.series._replace(labels=self._model_label | each.series.labels))
                for each in histories
            ]
        self.rows += node.add_stretch(histories, sorted(failed_ms))
        if self.rows > MAX_ROWS and not self._is_endless:
            raise too_many_rows()

    def close(self) -> None:
        for node in self._nodes.values():
            node.stop()

    def stop_missing(self, now_ms: int) -> None:
        """Stops the nodes that have missed several scrapes, with no failed one to show a fault."""
        for node in self._nodes.values():
            node.stop_if_missing(now_ms)

    def forget(self, before_ms: int) -> None:
        self._nodes = {name: node for name, node in self._nodes.items() if node.now_ms >= before_ms}
        self._gpu_count = sum(len(node.gpus) for node in self._nodes.values())
