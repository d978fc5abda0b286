from contextlib import ExitStack

import pytest

from tests.support.system import running
from tests.support.world import World


@pytest.fixture
def start(one_database):
    """Gives a world and the system that watches it, which has a pager."""
    with ExitStack() as stack:

        def start(nodes, gpus=4, kubernetes=True):
            world = World(nodes, gpus, kubernetes)
            return world, stack.enter_context(running(world, one_database, pager=True))

        yield start
