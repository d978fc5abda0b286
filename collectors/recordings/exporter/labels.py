"""Undoes what a scrape does to dcgm-exporter's labels."""

import re
from collections.abc import Container

from collectors.gpus.dcgm_page import clean_labels

# `Hostname` is the exporter's pod or container unless it is told the node's name, so those come first.
_NODE_LABELS = ("kubernetes_node", "node", "nodename", "node_name", "Hostname", "hostname")
_EXPORTER_POD = re.compile(r"(?:dcgm|gpu-metrics)-exporter|^nvidia-dcgm")
_EXPORTED = "exported_"


def as_served(scraped: dict[str, str], exporter_pods: Container[str] = ()) -> tuple[str, dict[str, str]]:
    """The node, if any label names it, and the labels that the exporter gave.

    Prometheus puts the exporter's own pod in `pod`, and moves the GPU's holder to `exported_pod`.

    >>> as_served({"pod": "dcgm-exporter-x", "exported_pod": "train-0", "instance": "gpu-1:9400"})
    ('gpu-1', {'instance': 'gpu-1:9400', 'pod': 'train-0'})
    """
    labels = clean_labels(scraped)
    node = next(filter(None, map(labels.get, _NODE_LABELS)), re.sub(r":\d+$", "", labels.get("instance", "")))
    pod = labels.get("pod", "")
    if pod in exporter_pods or _EXPORTER_POD.search(pod):
        del labels["pod"]
    for name in [name for name in labels if name.startswith(_EXPORTED)]:
        labels[name.removeprefix(_EXPORTED)] = labels.pop(name)
    return node, labels
