"""Undoes what a scrape does to dcgm-exporter's labels."""

import re

from collectors.gpus.dcgm_page import clean_labels

# `Hostname` is the exporter's pod or container unless it is told the node's name, so those come first.
_NODE_LABELS = ("kubernetes_node", "node", "nodename", "node_name", "Hostname", "hostname", "host")
_EXPORTER_POD = re.compile(r"(?:dcgm|gpu-metrics)-exporter|^nvidia-dcgm")
# What the exporter calls every node whose DCGM engine it reaches over TCP.
_LOOPBACK = re.compile(r"localhost(?:\.localdomain)?|127\.0\.0\.1|::1")
_EXPORTED = "exported_"
# The target that was scraped last is the one whose `up` is known.
_OF_FEDERATION = ("exported_job", "exported_instance")


def as_served(scraped: dict[str, str], pod_is_target: bool = False) -> tuple[str, dict[str, str]]:
    """The node, if any label names it, and the labels that the exporter gave.

    Prometheus puts the exporter's own pod in `pod`, and moves the GPU's holder to `exported_pod`.

    >>> as_served({"pod": "dcgm-exporter-x", "exported_pod": "train-0", "instance": "gpu-1:9400"})
    ('gpu-1', {'instance': 'gpu-1:9400', 'pod': 'train-0'})
    """
    labels = clean_labels(scraped)
    names = (name for label in _NODE_LABELS if (name := labels.get(label)) and not _LOOPBACK.fullmatch(name))
    node = next(names, re.sub(r":\d+$", "", labels.get("instance", "")))
    for label in ("pod", "pod_name"):
        if _EXPORTER_POD.search(labels.get(label, "")) or (pod_is_target and label == "pod"):
            labels.pop(label, None)
    for name in [name for name in labels if name.startswith(_EXPORTED) and name not in _OF_FEDERATION]:
        labels[name.removeprefix(_EXPORTED)] = labels.pop(name)
    return node, labels
