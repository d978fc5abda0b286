"""Finds the least harmful set of victims that lets a waiting gang fit, node by node."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from detectors.scheduling.work import gpu_units
from warpvane.control.live_objects import LiveNode, LivePod
from warpvane.control.reclaim.victims import Candidate

# Sums of tenths of a core aren't exact.
_SLACK = 1e-6

Amounts = dict[str, float]
Harm = tuple[float, ...]


class Room(NamedTuple):
    # By the waiting pod's UID.
    nodes: dict[str, str]
    taken: tuple[Candidate, ...]


class _Option(NamedTuple):
    harm: Harm
    taken: list[Candidate]


def _harm(taken: Collection[Candidate]) -> Harm:
    """Work that does something counts before any amount of work that does nothing."""
    victims = [each.victim for each in taken]
    return (
        sum(each.gpus for each in victims if each.use != "idle"),
        sum(each.gpus for each in victims),
        max((each.priority for each in victims), default=0),
        len(victims),
        max((each.since.timestamp() for each in victims), default=0),
    )


def by_node(candidates: Iterable[Candidate]) -> dict[str, list[Candidate]]:
    """The least harmful first."""
    found: dict[str, list[Candidate]] = defaultdict(list)
    for candidate in sorted(candidates, key=lambda each: _harm([each])):
        for name in {pod.node for pod in candidate.pods}:
            found[name].append(candidate)
    return dict(found)


def _plus(amounts: Amounts, pod: LivePod, sign: int = 1) -> Amounts:
    return amounts | {name: amounts.get(name, 0) + sign * amount for name, amount in pod.takes.items()}


class RoomFinder:
    """Tracks what is used on each node. A waiting pod counts on the node to which it is nominated."""

    def __init__(
        self,
        nodes: Sequence[LiveNode],
        usable: Collection[str],
        pods: Iterable[LivePod],
        budgets: dict[str, int],
    ) -> None:
        self._nodes, self._budgets = {node.name: node for node in nodes}, Counter(budgets)
        self._usable = [node for node in nodes if node.name in usable]
        self._admitting: dict[object, list[LiveNode]] = {}
        self._used: dict[str, Amounts] = {name: {} for name in self._nodes}
        # Each with its node: all pods, and the pods that have anti-affinity.
        self._pods: list[tuple[LivePod, str]] = []
        self._with_anti_affinity: list[tuple[LivePod, str]] = []
        self._promised: set[Candidate] = set()
        # Each entry keeps its candidates alive, so that Python doesn't reuse the `id` in its key.
        self._hopeless: dict[object, tuple[set[str], object]] = {}
        for pod in pods:
            if (name := pod.node or pod.nominated) in self._nodes:
                self._used[name] = _plus(self._used[name], pod)
                self._add(pod, name)

    def _add(self, pod: LivePod, node: str) -> None:
        self._pods.append((pod, node))
        self._with_anti_affinity += [(pod, node)] if pod.anti_affinity else []

    def reserve(self, waiters: Sequence[LivePod], room: Room) -> None:
        """Room freed beyond the waiters' need goes to nobody else, since the eviction may be withdrawn."""
        after: dict[str, Amounts] = {}
        moves = [(pod, pod.node, -1) for each in room.taken for pod in each.pods if pod.node in self._nodes]
        for pod, name, sign in (*moves, *((pod, room.nodes[pod.uid], 1) for pod in waiters)):
            after[name] = _plus(after.get(name, self._used[name]), pod, sign)
        for name, amounts in after.items():
            self._used[name] = {key: max(n, self._used[name].get(key, 0)) for key, n in amounts.items()}
        for candidate in room.taken:
            self._promised.add(candidate)
            self._budgets -= candidate.budgets
        for pod in waiters:
            self._add(pod, room.nodes[pod.uid])

    def nodes_for(self, pod: LivePod) -> list[LiveNode]:
        """The nodes that the pod may use, and that would fit it if they were empty."""
        rules = pod.constraints, pod.volume_zones
        if rules not in self._admitting:
            self._admitting[rules] = [node for node in self._usable if node.admits(pod)]
        if pod.shape not in self._admitting:
            self._admitting[pod.shape] = [n for n in self._admitting[rules] if not _lack(pod, n, {})]
        return self._admitting[pod.shape]

    def _worth_trying(self, pod: LivePod, candidates: dict[str, list[Candidate]]) -> list[LiveNode]:
        """A node that lacks GPUs with all its candidates gone always will, as a plan only ever fills it."""
        wanted = gpu_units(pod.takes)
        if (key := (id(candidates), *wanted.items())) not in self._hopeless:
            hopeless = set()
            for node in self._usable:
                going = [
                    p for each in candidates.get(node.name, ()) for p in each.pods if p.node == node.name
                ]
                for name, amount in wanted.items():
                    stays = self._used[node.name].get(name, 0) - sum(p.takes.get(name, 0) for p in going)
                    if stays + amount > node.offers(name) + _SLACK:
                        hopeless.add(node.name)
            self._hopeless[key] = hopeless, candidates
        hopeless, _ = self._hopeless[key]
        return [node for node in self.nodes_for(pod) if node.name not in hopeless]

    def find(
        self, waiters: Sequence[LivePod], candidates: dict[str, list[Candidate]], most_pods: float
    ) -> Room | None:
        """Places all of the gang or none. The search is greedy, so it may miss a placement that exists."""
        ordered = sorted(waiters, key=lambda pod: (-pod.gpus, -pod.takes.get("cpu", 0), pod.name))
        choices = [(pod, self._worth_trying(pod, candidates)) for pod in ordered]
        room = self._place(choices, candidates, most_pods)
        if not (room and len(waiters) > 1 and any(len(each.pods) > 1 for each in room.taken)):
            return room
        # A gang that was taken for a later member may have made room for an earlier one too.
        near = {*room.nodes.values(), *(pod.node for each in room.taken for pod in each.pods)}
        choices = [(pod, [node for node in nodes if node.name in near]) for pod, nodes in choices]
        for spared in sorted(room.taken, key=lambda each: _harm([each]), reverse=True):
            if spared in room.taken:
                others = by_node(each for each in room.taken if each is not spared)
                room = self._place(choices, others, most_pods) or room
        return room

    def _place(
        self,
        choices: list[tuple[LivePod, list[LiveNode]]],
        candidates: dict[str, list[Candidate]],
        most_pods: float,
    ) -> Room | None:
        taken: list[Candidate] = []
        placed: list[tuple[LivePod, str]] = []
        used, spent = self._used.copy(), self._promised.copy()
        # By node and shape, until something on that node changes.
        known: dict[str, dict[bytes, _Option | None]] = defaultdict(dict)

        def option(pod: LivePod, node: LiveNode) -> _Option | None:
            if pod.shape not in (own := known[node.name]):
                there = [each for each in candidates.get(node.name, ()) if each not in spent]
                own[pod.shape] = self._clear(_lack(pod, node, used[node.name]), node, there, taken, most_pods)
            return own[pod.shape]

        for pod, nodes in choices:
            barred = self._barred(pod, placed, taken)
            nodes = [node for node in nodes if barred.isdisjoint(node.labels.items())] if barred else nodes
            while True:
                options = ((found, node.name) for node in nodes if (found := option(pod, node)))
                if (best := min(options, key=lambda each: each[0].harm, default=None)) is None:
                    return None
                (_, more), name = best
                if self._may_take([*taken, *more], most_pods):
                    break
                # This option was found before other members had used up the cap or a budget.
                del known[name]
            placed.append((pod, name))
            taken += more
            spent.update(more)
            leaving = [(each, each.node, -1) for own in more for each in own.pods if each.node in used]
            for moved, where, sign in ((pod, name, 1), *leaving):
                used[where] = _plus(used[where], moved, sign)
                known.pop(where, None)
        return Room({pod.uid: name for pod, name in placed}, tuple(taken))

    def _clear(
        self, lack: Amounts, node: LiveNode, there: list[Candidate], taken: list[Candidate], most_pods: float
    ) -> _Option | None:
        """Take the least harmful until nothing is lacking, and then give back whatever wasn't needed."""
        if not lack:
            return _Option((), [])

        def suffice(chosen: Iterable[Candidate]) -> bool:
            pods = [pod for each in chosen for pod in each.pods if pod.node == node.name]
            return all(sum(pod.takes.get(key, 0) for pod in pods) >= n - _SLACK for key, n in lack.items())

        if not (there and suffice(there)):
            return None
        # Small candidates that are of no help may use up a limit, so each is also tried by itself.
        ways = [[each] for each in there if suffice([each]) and self._may_take([*taken, each], most_pods)]
        chosen: list[Candidate] = []
        for candidate in there if len(there) > 1 else ():
            if self._may_take([*taken, *chosen, candidate], most_pods):
                chosen.append(candidate)
                if suffice(chosen):
                    for spared in reversed(chosen.copy()):
                        if suffice(others := [each for each in chosen if each is not spared]):
                            chosen = others
                    ways.append(chosen)
                    break
        return min((_Option(_harm(way), way) for way in ways), key=lambda each: each.harm, default=None)

    def _may_take(self, candidates: list[Candidate], most_pods: float) -> bool:
        if candidates and sum(len(each.pods) for each in candidates) > most_pods:
            return False
        needed = [each.budgets for each in candidates if each.budgets]
        return not needed or all(n <= self._budgets[name] for name, n in sum(needed, Counter[str]()).items())

    def _barred(
        self, pod: LivePod, placed: list[tuple[LivePod, str]], taken: list[Candidate]
    ) -> set[tuple[str, str]]:
        """The labels of the nodes that anti-affinity rules out, whether the pod's own or another's."""
        gone = {each.uid for candidate in taken for each in candidate.pods}
        return {
            (key, self._nodes[name].labels[key])
            for other, name in (*(self._pods if pod.anti_affinity else self._with_anti_affinity), *placed)
            if other.uid not in gone
            for key in (*pod.anti_affinity_keys(other), *other.anti_affinity_keys(pod))
            if key in self._nodes[name].labels
        }


def _lack(pod: LivePod, node: LiveNode, used: Amounts) -> Amounts:
    return {
        name: short
        for name, amount in pod.takes.items()
        if (short := amount + used.get(name, 0) - node.offers(name)) > _SLACK
    }
