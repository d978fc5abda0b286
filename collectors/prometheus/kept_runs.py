"""Keeps the names of inferred runs across a restart.

Such a run is named after the time at which it was first read. Under a new name it would pass for a later job,
which ends its incidents and counts as proof that a broken GPU works again.
"""

from collections.abc import Iterable, Mapping

from collectors.bindings.exporter_labels import as_bindings, unnamed_allocations
from collectors.bindings.inferred_runs import is_settled
from schemas.events import Binding, Bindings, Timed


def inferred_runs(bindings: Iterable[Binding]) -> dict[str, str]:
    """By GPU."""
    return {gpu: each.run for each in bindings if _is_inferred(each) for gpu in each.gpus}


def _is_inferred(binding: Binding) -> bool:
    return binding == Binding(binding.run, binding.gpus)


class KeptRuns:
    """A GPU keeps its run for as long as it is in use without a break."""

    def __init__(self, before: Mapping[str, str]) -> None:
        self._before = dict(before)
        self._by_node: dict[str, dict[str, str]] = {}

    @property
    def runs(self) -> dict[str, str]:
        """What the next start needs as `before`."""
        return {gpu: run for own in self._by_node.values() for gpu, run in own.items()}

    def renamed(self, events: list[Timed]) -> list[Timed]:
        return [
            each._replace(event=self._rename(each.event)) if type(each.event) is Bindings else each
            for each in events
        ]

    def _rename(self, event: Bindings) -> Bindings:
        found, known, runs = inferred_runs(event.bindings), self._by_node.pop(event.node, {}), {}
        for gpu, run in found.items():
            earlier = self._before.pop(gpu, None) or known.get(gpu, run)
            runs[gpu] = earlier if is_settled(earlier) else run
        if runs:
            self._by_node[event.node] = runs
        if runs == found:
            return event
        named = (each for each in event.bindings if not _is_inferred(each))
        return Bindings(event.node, (*named, *as_bindings(unnamed_allocations(runs))))
