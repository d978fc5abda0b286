"""Makes a demo cluster's nodes, and starts its work."""

import uuid
from collections.abc import Iterator
from itertools import count
from random import Random

import numpy as np
from msgspec.structs import replace

from warpvane.simulator.demo_fleet.assigned_groups import AssignedGroup, host_resources
from warpvane.simulator.demo_fleet.backlog import backlog
from warpvane.simulator.demo_fleet.plan import DemoCluster, Pool
from warpvane.simulator.demo_fleet.work import SCRIPTS
from warpvane.simulator.nodes import Node
from warpvane.simulator.spec import MAX_HOURS, FleetSpec
from warpvane.simulator.workloads.jobs import background_noise
from warpvane.simulator.world import GpuGroup, World

_INTERVAL_S = 15
_DRIVER = "580.95.05"
# The past's workloads are numbered below this.
_FIRST_NUMBER = 2000


def node_names(pool: Pool) -> list[str]:
    return [f"{pool.name}-{number + 1:02d}" for number in range(pool.gpus // pool.kit.model.per_node)]


def _nodes(demo: DemoCluster, pool: Pool, first_slot: int, rng: Random) -> Iterator[Node]:
    size, fabric = pool.kit.model.per_node, uuid.UUID(int=rng.getrandbits(128))
    for number, name in enumerate(node_names(pool)):
        node = Node(name, pool.kit, first_slot + number * size, size, pool.name, Random(rng.getrandbits(64)))
        domain = f"{fabric}.{number // pool.nodes_per_domain + 1}" if pool.nodes_per_domain else None
        gpus = tuple(
            replace(
                gpu,
                serial=f"165{rng.randrange(10**10):010d}",
                minor=gpu.index,
                driver=_DRIVER,
                nvlink_domain=domain,
            )
            for gpu in node.inventory.gpus
        )
        reported_pool = "" if demo.scheduler == "kubernetes" else pool.name
        node.inventory = replace(node.inventory, gpus=gpus, pool=reported_pool)
        yield node


def build_world(demo: DemoCluster, seed: int, start_ms: int) -> World:
    """The world lasts for as long as a simulation can."""
    rng, on_kubernetes = Random(f"{demo.cluster} {seed}"), demo.scheduler == "kubernetes"
    placed: list[tuple[Pool, Node]] = []
    gpus = 0
    for pool in demo.pools:
        placed += [(pool, node) for node in _nodes(demo, pool, gpus, rng)]
        gpus += pool.gpus
    spec = FleetSpec(
        seed=rng.getrandbits(32),
        gpus=gpus,
        hours=MAX_HOURS,
        interval_s=_INTERVAL_S,
        kubernetes=on_kubernetes,
        # Only Kubernetes tells a workload's class.
        classes=on_kubernetes,
        start_ms=start_ms,
    )
    world = World(spec, [node for _, node in placed])
    world.numbers = count(_FIRST_NUMBER)
    whole = GpuGroup(world, np.arange(gpus), rng)
    for pool, node in placed:
        world.kubernetes.change_node(
            node,
            instance_type=pool.instance_type,
            capacity_type=pool.capacity,
            allocatable=host_resources(len(node.slots)),
        )
        world.timeline.spawn(background_noise(whole.part(node.slots)))
    first = 0
    for pool in demo.pools:
        for assignment in pool.assignments:
            slots, first = whole.slots[first : first + assignment.gpus], first + assignment.gpus
            group = AssignedGroup(world, slots, Random(rng.getrandbits(64)), demo, pool, assignment)
            world.timeline.spawn(SCRIPTS[assignment.use](group))
    for script in backlog(whole) if on_kubernetes else ():
        world.timeline.spawn(script)
    return world
