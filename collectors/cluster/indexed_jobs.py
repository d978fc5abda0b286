"""Whether the pods of an Indexed Job are ranks of one run, or a sweep of independent tasks.

Kubernetes doesn't say. But ranks have to find each other, and that shows in a pod's spec.
Commands and environments are only searched here, and never kept.
"""

import re
from collections.abc import Iterator

from collectors.cluster.api import Json

_INDEX = "batch.kubernetes.io/job-completion-index"
# Set under `backoffLimitPerIndex`, where one index may fail while the others go on.
_FAILURES_OF_INDEX = "batch.kubernetes.io/job-index-failure-count"
_RDMA_RESOURCE = re.compile(r"rdma|/efa$|/hostdev|/mlnx")
# Flags and variables of torchrun, Accelerate, DeepSpeed, JAX and vLLM. A task of a sweep may use the same
# launchers on one node, so only values that reach beyond the pod count.
_SPANS_NODES = re.compile(
    r"""
    (nnodes|num[-_]nodes|num[-_]machines) [= ]+ ["']? ([2-9]|1[0-9:])
    | (node[-_]rank|machine[-_]rank|process[-_]id) [= ]+ ["']? \$ [({]? JOB_COMPLETION_INDEX
    | (master[-_]addr|rdzv[-_]endpoint|coordinator[-_]address|main[-_]process[-_]ip) [= ]+ ["']?
      (?!localhost|127\.|0\.0\.0\.0) (\w|\$\(\w+\)-0|\$\{\w+\}-0)
    """,
    re.IGNORECASE | re.VERBOSE,
)


def is_indexed_rank(pod: Json) -> bool:
    metadata, spec = pod["metadata"], pod["spec"]
    annotations = metadata.get("annotations") or {}
    if _INDEX not in annotations or _FAILURES_OF_INDEX in annotations:
        return False
    # A subdomain gives each pod a DNS name, which is Kubernetes' own way for them to meet.
    return bool(spec.get("subdomain")) or any(map(_has_peers, spec["containers"]))


def _has_peers(container: Json) -> bool:
    limits = container.get("resources", {}).get("limits", {})
    return any(map(_RDMA_RESOURCE.search, limits)) or bool(_SPANS_NODES.search(" ".join(_words(container))))


def _words(container: Json) -> Iterator[str]:
    yield from container.get("command", ())
    yield from container.get("args", ())
    for variable in container.get("env", ()):
        is_index = _INDEX in variable.get("valueFrom", {}).get("fieldRef", {}).get("fieldPath", "")
        # The semicolon keeps an empty value from taking the next word as its own.
        yield f"{variable['name']}={'$JOB_COMPLETION_INDEX' if is_index else variable.get('value', '')};"
