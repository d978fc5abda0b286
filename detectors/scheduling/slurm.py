"""Why a Slurm job waits: what Slurm's own reason adds to our sums."""

import re
from collections.abc import Callable
from functools import cache, cached_property

import numpy as np

from detectors.scheduling.causes import Causes, Why, beside_free, say_free
from detectors.scheduling.fit import Room
from detectors.scheduling.work import Shape, Work
from schemas.cluster import SlurmJob
from schemas.text import listed


class SlurmCauses(Causes):
    _NOUN, _CLOSED = "job", "drained or down"

    @cached_property
    def _fits_open_nodes(self) -> Callable[[tuple[Shape, ...]], bool]:
        """Whether it would fit if the nodes that are in service were empty."""
        everything = np.ones(len(self._room.pods), bool)
        return cache(lambda shapes: self._room.fit_all(shapes, everything, host=()))

    def _of_weighed(self, work: Work) -> Why:
        """Slurm knows of reservations, licences and jobs without GPUs, so its reason outranks our sums."""
        if (job := work.slurm) is None:
            return super()._of_weighed(work)
        room, code = self._room, re.split("[:,]", work.reason)[0]
        _, free, base = self._candidates(work.shapes)
        if job.wait == "stuck":
            detail, place = f"Slurm can't start it as it is ({code})", f"{code} in {work.namespace}"
            return Why("other", detail, place, base.resource, avoidable=True, variant="stuck")
        if job.wait == "quota":
            limit = _limit_of(work, job, code)
            unused = free if base.model and room.fit_all(work.shapes) else None
            detail = f"{limit} is at its limit ({code}), {beside_free(base)}"
            return base._replace(cause="quota", detail=detail, place=limit, unused=unused)
        closed = room.fitting_once_open(work.shapes[0]) & ~room.ready
        if closed.any() and self._could_hold(work.shapes) and not self._fits_open_nodes(work.shapes):
            named = self._named(closed)
            return base._replace(
                cause="no_fitting_node",
                detail=f"it needs nodes that are {self._CLOSED} ({listed(named, 3)})",
                place=f"{base.resource} closed in {listed(self._pools.among(closed))}",
                nodes=named,
                avoidable=True,
                variant="closed",
            )
        if job.wait == "nodes" or not self._fits_open_nodes(work.shapes):
            detail = "the nodes that it needs are reserved, powered down or otherwise not available"
            return base._replace(cause="no_fitting_node", detail=detail, place=f"partition {job.partition}")
        why = self._evaluate(work.shapes, None, frozenset(), False)
        if code == "Priority" and why.cause in ("other", "cpu_memory"):
            detail = f"{say_free(why.free, why.unit)}, but jobs of higher priority are ahead of it"
            return base._replace(cause="priority", detail=detail)
        if why.cause == "other" or code not in ("Resources", "Priority"):
            return base._replace(detail=f"Slurm gives the reason {code}, {beside_free(base)}")
        return why


def causes_in(room: Room) -> type[Causes]:
    return SlurmCauses if room.is_slurm else Causes


def _limit_of(work: Work, job: SlurmJob, code: str) -> str:
    """Whose limit holds it back."""
    if not code.startswith("QOS"):
        return f"account {work.namespace or '?'}"
    qos = f"QOS {job.qos or '?'}"
    return f"{work.workload.partition('/')[0]} in {qos}" if "PerUser" in code else qos
