"""Places scenarios on nodes, and runs them."""

import re
from collections.abc import Iterator, Mapping, Sequence
from random import Random

import numpy as np

from schemas.events import Message, Record, RecordingEnded
from warpvane.simulator.collector import records
from warpvane.simulator.faults.catalog import choose_faults
from warpvane.simulator.gpus import Slots
from warpvane.simulator.hardware import KITS_BY_VENDOR, Kit
from warpvane.simulator.nodes import Node
from warpvane.simulator.spec import FleetSpec
from warpvane.simulator.truth import GpuName
from warpvane.simulator.workloads.catalog import HEALTHY
from warpvane.simulator.workloads.jobs import background_noise, jobs
from warpvane.simulator.world import GpuGroup, Scenario, World

# The rest of a fleet stays healthy, however many faults are asked for.
_MOST_FAULTY = 0.7


class Layout:
    """Nodes are added as scenarios need them."""

    def __init__(self, spec: FleetSpec, kits: Mapping[Kit, int] | None = None) -> None:
        self.spec, self.rng = spec, Random(f"layout {spec.seed}")
        self._kits = kits or KITS_BY_VENDOR[spec.vendor]
        self.nodes: list[Node] = []
        self.groups: list[tuple[Scenario, Slots]] = []
        self.gpus = 0
        self._spare: dict[Kit, list[Slots]] = {}

    def place(self, scenario: Scenario, most_gpus: float) -> bool:
        """False if no kit suits the scenario, or if it would take the fleet past that size."""
        suited = [kit for kit in self._kits if scenario.suits(kit)]
        if not (scenario.kit or suited):
            return False
        kit = scenario.kit or self.rng.choices(suited, [self._kits[kit] for kit in suited])[0]
        spare, size = self._spare.setdefault(kit, []), self.rng.choice(scenario.gpus or (0,))
        fit = next((position for position, slots in enumerate(spare) if 0 < size <= len(slots)), None)
        if fit is not None:
            slots = spare.pop(fit)
        else:
            nodes = 1 if size else self.rng.choice(scenario.nodes)
            if self.gpus + nodes * kit.model.per_node > most_gpus:
                return False
            pool = f"shared-{len(self.groups)}" if scenario.own_pool else ""
            slots = np.concatenate([self._add_node(kit, kit.model.per_node, pool) for _ in range(nodes)])
        if 0 < size < len(slots):
            spare.append(slots[size:])
        self.groups.append((scenario, slots[: size or None]))
        return True

    def _add_node(self, kit: Kit, size: int, pool: str = "") -> Slots:
        family = re.sub("GeForce |Instinct ", "", kit.model.name).split()[1].partition("-")[0].lower()
        name, rng = f"{family}-{len(self.nodes) + 1:02d}", Random(self.rng.getrandbits(64))
        self.nodes.append(Node(name, kit, self.gpus, size, pool or family, rng))
        self.gpus += size
        return self.nodes[-1].slots

    def fill(self) -> None:
        """Adds healthy work, up to exactly the size that was asked for."""
        scenarios, weights = zip(*(each for each in HEALTHY if each[0].can_run_in(self.spec)), strict=True)
        refusals = 0
        while refusals < 30:
            refusals += not self.place(self.rng.choices(scenarios, weights)[0], self.spec.gpus)
        plain, kit = Scenario("training", jobs), next(iter(self._kits))
        while left := min(self.spec.gpus - self.gpus, kit.model.per_node):
            self.groups.append((plain, self._add_node(kit, left)))
        self.groups += [(plain, slots) for spare in self._spare.values() for slots in spare]


class Simulation:
    """`truth` is whole once `records` has been read to its end, which can be done once."""

    def __init__(
        self, spec: FleetSpec, scenarios: Sequence[Scenario] = (), kits: Mapping[Kit, int] | None = None
    ) -> None:
        """Given `scenarios`, it runs those in place of faults of its own choice.

        `kits` has each kit's weight, in place of those of the spec's vendor.
        """
        layout = Layout(spec, kits)
        for scenario in scenarios or choose_faults(spec, layout.rng):
            layout.place(scenario, spec.gpus * (1 if scenarios else _MOST_FAULTY))
        layout.fill()
        self._world = world = World(spec, layout.nodes)
        self.spec, self.truth, self.nodes = spec, world.truth, len(layout.nodes)
        self.span_ms = spec.start_ms, world.end_ms
        noise = [(Scenario("noise", background_noise), node.slots) for node in layout.nodes]
        for number, (scenario, slots) in enumerate(layout.groups + noise):
            world.timeline.spawn(
                scenario.script(GpuGroup(world, slots, Random(f"lane {spec.seed} {number}")))
            )

    def gpu_names(self) -> tuple[GpuName, ...]:
        return self._world.names(np.arange(self.spec.gpus))

    def records(self) -> Iterator[Record]:
        time_ms = self.spec.start_ms
        for record in records(self._world):
            time_ms = record.time_ms
            yield record
        yield Record(time_ms, Message(1, self.spec.name, 0, 0, RecordingEnded()))
