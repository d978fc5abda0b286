"""Whose doing it is that a Slurm node takes no work."""

import pytest

from collectors.slurm.nodes import read_node
from collectors.slurm.records import Node


@pytest.mark.parametrize(
    ("reason", "user", "state"),
    [
        ("new fans", "ana", "cordoned"),
        ("Xid 79 : reboot complete", "root", "cordoned"),
        ("Not responding", "root", "not_ready"),
        ("Node unexpectedly rebooted", "root", "not_ready"),
        ("Xid 79 : reboot timed out", "root", "not_ready"),
        ("a reason of a later release", "slurm", "not_ready"),
        ("new fans", None, "not_ready"),
    ],
)
def test_only_a_node_that_a_person_set_down_is_muted(reason, user, state):
    found = read_node(Node("n", ["DOWN"], reason=reason, reason_set_by_user=user, gres="gpu:4"))
    assert (found.state, found.is_closed) == (state, True)
