"""A node whose pods go through a list of states."""

from schemas.cluster import ClusterState, Pod
from tests.support.scenarios import Scenario

POD = Pod(name="train-a", namespace="ml", uid="a", state="running", workload="train", run="train-1")


def with_pods(states):
    scenario = Scenario(60, every_s=30)
    for minute, pods in states:
        scenario.event(minute, ClusterState(0, 1, tuple(pods)))
    return scenario
