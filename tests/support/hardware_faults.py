"""A node whose error counters and links are healthy, and the check of one fault on it."""

import numpy as np

from tests.support.scenarios import Scenario, minute_of

SOUND = {
    **dict.fromkeys(("ecc_corrected", "ecc_uncorrected", "remap_pending", "remap_failed"), 0),
    **dict.fromkeys(("pcie_replays", "nvlink_crc_errors", "nvlink_recoveries"), 7),
    "pcie_width": 16,
    "max_pcie_width": 16,
    "pcie_generation": 5,
    "nvlinks_up": 18,
}


def healthy_node(minutes=30):
    return Scenario(minutes, every_s=30).set(**SOUND)


def rising(per_minute, start=10):
    return lambda minute: 7 + per_minute * np.maximum(minute - start, 0)


def assert_one_alert(kind, cause, severity, within_minutes, levels):
    """For a fault that gives GPU 2 these `levels` from minute 10."""
    (incident,) = healthy_node(40).set(10, gpus=[2], **levels).incidents()
    assert (incident.kind, incident.cause, incident.severity) == (kind, cause, severity), incident
    assert ([gpu.index for gpu in incident.gpus], incident.job) == ([2], "ml/train"), incident
    assert 10 <= minute_of(incident.alerted_at) <= 10 + within_minutes, incident
    assert "nan" not in incident.summary, incident
