"""What Kubernetes and a collector report of a scenario's node, and a healthy node to run beside it."""

from msgspec.structs import replace

from schemas.cluster import ClusterNode, ClusterState, Problem
from schemas.events import Status
from tests.support.scenarios import Scenario


def bystander(minutes=30):
    return Scenario(minutes, 1, 30, node="other").held_by("other-1")


def kubernetes(scenario, minute, **fields):
    """The bystander's node is a sound one of the same pool."""
    sound = ClusterNode(name="other", state="ready", pool="a", advertised={"nvidia.com/gpu": 1})
    own = replace(sound, name="n1", **{"advertised": {"nvidia.com/gpu": scenario.shape[1]}} | fields)
    return scenario.event(minute, ClusterState(0, 1, (sound, own)))


def says(scenario, minute, *kinds):
    return scenario.event(minute, Status("n1", tuple(Problem(kind, "so it says") for kind in kinds)))
