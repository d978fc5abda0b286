"""Says whose an attempt is."""

from detectors.cluster import Allocation
from schemas.cluster import Pod
from schemas.runs import Attempt
from schemas.text import clean_name


def set_owner(attempt: Attempt, owner: Pod | Allocation) -> None:
    names = owner.namespace, owner.workload, owner.team, owner.user
    attempt.namespace, attempt.workload, attempt.team, attempt.user = map(clean_name, names)
    attempt.workload_class = owner.workload_class
