"""Whose work an incident names."""

import pytest
from msgspec.structs import replace

from detectors.settings import Override
from schemas.cluster import ClusterNode, ClusterState
from schemas.events import Binding
from schemas.incidents import MAX_PODS_LISTED
from stream_jobs.pipeline.settings import DetectionSettings
from tests.support.scenarios import IDLE, Scenario, judge


class Pods(Scenario):
    """Each GPU of a run is a pod of its own, and each workload has its own user."""

    def events(self):
        return [each._replace(event=self._by_pod(each.event)) for each in super().events()]

    def _by_pod(self, event):
        if not hasattr(event, "bindings"):
            return event
        pods = (
            replace(each, gpus=(gpu,), pod=f"pod-{gpu[4:]}", user=f"{each.workload}-user")
            for each in event.bindings
            for gpu in each.gpus
        )
        return replace(event, bindings=tuple(pods))


def test_a_large_jobs_incident_lists_the_blamed_pod_first_and_counts_the_rest():
    nodes = [Pods(3, 8, 60, node=f"n{number}") for number in range(5)]
    nodes[4].xid(2, 79, 6)
    (xid,) = judge(*nodes).incidents()
    assert (xid.user, xid.pods[0], len(xid.pods)) == ("train-user", "pod-n4-6", MAX_PODS_LISTED)
    assert (xid.pod_count, xid.slurm_job, xid.faults[0].user) == (40, None, "train-user")
    assert [(each.job, each.pods) for each in xid.affected] == [("ml/train", ("pod-n4-6",))]


def test_a_node_that_dies_names_every_job_that_was_on_it():
    dead = Pods(12, 3, 60, node="dead").held_by("serve-1", gpus=[2]).silent(4, 13)
    (silent,) = judge(dead, Pods(12, 1, 60).held_by("other-1")).incidents()
    assert (silent.kind, silent.user) == ("node_silent", None)
    assert [(each.user, each.pods) for each in silent.affected] == [
        ("train-user", ("pod-dead-0", "pod-dead-1")),
        ("serve-user", ("pod-dead-2",)),
    ]


def test_a_slurm_jobs_incident_has_its_id_and_user_and_hits_nobody_else():
    class Job(Scenario):
        def _binding(self, run, ids, runs):
            return Binding("slurm/812_3", ids, "ada/fit", "physics", "physics", user="ada")

    (idle,) = Job(45, 1, 60).set(2, **IDLE).of_kind("idle_holding")
    assert (idle.user, idle.slurm_job, idle.pods, idle.affected) == ("ada", "812_3", (), ())


@pytest.mark.parametrize(
    "named", [{"user": "a-user"}, {"node": ("x", "a")}, {"pool": "sp*"}, {"team": "research", "node": "a"}]
)
def test_an_override_reaches_only_the_user_node_or_pool_that_it_names(named):
    nodes = [Pods(3, 1, 60, node=name).held_by(f"{name}-1").xid(2, 31, 0) for name in "ab"]
    # Its pool becomes known only after its GPU has.
    nodes[0].event(1, ClusterState(0, 1, (ClusterNode(name="a", state="ready", pool="spare"),)))
    settings = DetectionSettings(overrides=(Override(**named, set={"xid": {"severity": "critical"}}),))
    found = judge(*nodes, settings=settings).incidents()
    assert [each.nodes for each in found if each.severity == "critical"] == [("a",)]
    assert [each.pool for each in found if each.nodes == ("a",)] == ["spare"]
