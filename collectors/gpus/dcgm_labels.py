"""Recovers an exporter's own labels from those that a Prometheus scrape has rewritten."""

import re

from collectors.gpus.dcgm_page import clean_labels

# `Hostname` is the exporter's pod or container unless it is given the node's name, so those come first.
_NODE_LABELS = ("kubernetes_node", "node", "nodename", "node_name", "Hostname", "hostname", "host")
EXPORTER_POD = re.compile(r"(?:dcgm|gpu-metrics)-exporter|^nvidia-dcgm|-metrics-exporter-")
# What the exporter calls every node whose DCGM engine it reaches over TCP.
LOOPBACK = re.compile(r"localhost(?:\.localdomain)?|127\.0\.0\.1|::1")
_EXPORTED = "exported_"
# The target that was scraped last is the one whose `up` is known.
_OF_FEDERATION = ("exported_job", "exported_instance")


def scrape_target(labels: dict[str, str]) -> str:
    """The exporter's address. A federation that doesn't honour labels puts its own source in `instance`."""
    return labels.get("exported_instance") or labels.get("instance", "")


def host_names(labels: dict[str, str]) -> list[str]:
    """What the labels call the GPU's host, from the most trusted down."""
    names = [labels.get(_EXPORTED + label) or labels.get(label) for label in _NODE_LABELS]
    names.append(_host_of(scrape_target(labels)))
    return [name for name in names if name and not LOOPBACK.fullmatch(name)]


def _host_of(address: str) -> str:
    return re.sub(r":\d+$", "", address)


def as_served(scraped: dict[str, str], pod_is_target: bool = False) -> tuple[str, dict[str, str]]:
    """The node, if any label names it, and the labels that the exporter gave.

    Prometheus puts the exporter's own pod in `pod`, and moves the pod that uses the GPU to `exported_pod`.

    >>> as_served({"pod": "dcgm-exporter-x", "exported_pod": "train-0", "instance": "gpu-1:9400"})
    ('gpu-1', {'instance': 'gpu-1:9400', 'pod': 'train-0'})
    """
    labels = clean_labels(scraped)
    names = host_names(labels)
    node = names[0] if names else _host_of(scrape_target(labels))
    for label in ("pod", "pod_name"):
        if EXPORTER_POD.search(labels.get(label, "")) or (pod_is_target and label == "pod"):
            labels.pop(label, None)
    for name in [name for name in labels if name.startswith(_EXPORTED) and name not in _OF_FEDERATION]:
        labels[name.removeprefix(_EXPORTED)] = labels.pop(name)
    return node, labels
