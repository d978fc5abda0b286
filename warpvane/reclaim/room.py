"""Finds the least harmful set of victims that lets a waiting gang fit, node by node."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from warpvane.reclaim.objects import LiveNode, LivePod
from warpvane.reclaim.victims import Candidate

# Sums of tenths of a core aren't exact.
_SLACK = 1e-6


class Room(NamedTuple):
    # By the waiting pod's UID.
    nodes: dict[str, str]
    taken: tuple[Candidate, ...]


def _harm(taken: Collection[Candidate]) -> tuple[float, ...]:
    """Work that does something counts before any amount of work that does nothing."""
    victims = [each.victim for each in taken]
    return (
        sum(each.gpus for each in victims if each.use != "idle"),
        sum(each.gpus for each in victims),
        max((each.priority for each in victims), default=0),
        len(victims),
        max((each.since.timestamp() for each in victims), default=0),
    )


class Floor:
    """The nodes as they will be, once pods that are leaving have left and nominated ones have come."""

    def __init__(
        self, nodes: dict[str, LiveNode], pods: Iterable[LivePod], budgets: dict[str, int], most_pods: int
    ) -> None:
        self._nodes, self._budgets, self.most_pods = nodes, Counter(budgets), most_pods
        self._on: dict[str, list[LivePod]] = defaultdict(list)
        # The pods that keep others away, with their nodes.
        self._aloof: list[tuple[LivePod, str]] = []
        self._gone: set[str] = set()
        # By node, what plans would free and not use. No other may count on it, as those may be withdrawn.
        self._surplus: dict[str, Counter[str]] = defaultdict(Counter)
        for pod in pods:
            if pod.state != "leaving" and (name := pod.node or pod.nominated) in nodes:
                self._add(pod, name)

    def _add(self, pod: LivePod, node: str) -> None:
        self._on[node].append(pod)
        self._aloof += [(pod, node)] if pod.avoids else []

    def reserve(self, waiters: Sequence[LivePod], room: Room) -> None:
        freed: dict[str, Counter[str]] = defaultdict(Counter)
        for candidate in room.taken:
            for pod in candidate.pods:
                freed[pod.node].update(pod.requests)
            self._gone |= candidate.victim.uids
            self._budgets -= candidate.budgets
            self.most_pods -= len(candidate.pods)
        for pod in waiters:
            self._add(pod, room.nodes[pod.uid])
            freed[room.nodes[pod.uid]].subtract(pod.requests)
        for name, amounts in freed.items():
            self._surplus[name] += +amounts

    def find(
        self,
        waiters: Sequence[LivePod],
        nodes: Sequence[LiveNode],
        candidates: Iterable[Candidate],
        most_pods: float,
    ) -> Room | None:
        """All of the gang or none. It is greedy, so it may miss a way, but any that it finds will do."""
        admitted: dict[object, list[LiveNode]] = {}
        for pod in waiters:
            if pod.shape not in admitted:
                admitted[pod.shape] = [node for node in nodes if node.admits(pod)]
        ordered = sorted(waiters, key=lambda pod: (-pod.gpus, -pod.requests.get("cpu", 0), pod.name))
        choices = [(pod, admitted[pod.shape]) for pod in ordered]
        allowed = [each for each in candidates if each.victim.uids.isdisjoint(self._gone)]
        room = self._place(choices, sorted(allowed, key=lambda each: _harm([each])), most_pods)
        if room and len(waiters) > 1:
            # A gang that was taken for a later member may have made room for an earlier one too.
            used = set(room.nodes.values())
            used.update(pod.node for each in room.taken for pod in each.pods)
            choices = [(pod, [node for node in own if node.name in used]) for pod, own in choices]
            for spared in sorted(room.taken, key=lambda each: _harm([each]), reverse=True):
                if spared in room.taken:
                    others = [each for each in room.taken if each is not spared]
                    room = self._place(choices, others, most_pods) or room
        return room

    def _place(
        self, choices: list[tuple[LivePod, list[LiveNode]]], candidates: list[Candidate], most_pods: float
    ) -> Room | None:
        by_node: dict[str, list[Candidate]] = defaultdict(list)
        for candidate in candidates:
            for name in {pod.node for pod in candidate.pods}:
                by_node[name].append(candidate)
        taken: list[Candidate] = []
        placed: list[tuple[LivePod, str]] = []
        gone = set(self._gone)
        # Nodes only fill up, so one that had no room for a pod has none for its like.
        full: set[tuple[object, str]] = set()
        for pod, nodes in choices:
            barred, best = self._barred(pod, placed, gone), None
            for node in nodes:
                if (pod.shape, node.name) in full or not barred.isdisjoint(node.labels.items()):
                    continue
                there = [each for each in self._on[node.name] if each.uid not in gone]
                there += [each for each, name in placed if name == node.name]
                own = [each for each in by_node.get(node.name, ()) if each not in taken]
                more = self._clear(pod, node, there, own, taken, most_pods)
                if more is None:
                    full.add((pod.shape, node.name))
                elif not more:
                    best = node, more
                    break
                elif best is None or _harm(more) < _harm(best[1]):
                    best = node, more
            if best is None:
                return None
            placed.append((pod, best[0].name))
            taken += best[1]
            gone.update(uid for each in best[1] for uid in each.victim.uids)
        return Room({pod.uid: name for pod, name in placed}, tuple(taken))

    def _clear(
        self,
        pod: LivePod,
        node: LiveNode,
        there: list[LivePod],
        candidates: list[Candidate],
        taken: list[Candidate],
        most_pods: float,
    ) -> list[Candidate] | None:
        """Take the least harmful until the pod fits, and then give back whatever wasn't needed."""

        def fits(without: Iterable[Candidate]) -> bool:
            leaving = {each.uid for candidate in without for each in candidate.pods}
            staying = [each for each in there if each.uid not in leaving]
            return _fits(pod, node, staying, self._surplus[node.name])

        if fits(()):
            return []
        if not (candidates and fits(candidates)):
            return None
        options = []
        # Small ones that are of no help may use up a limit, so each is also tried by itself.
        for order in (candidates, *([each] for each in candidates)):
            chosen: list[Candidate] = []
            for candidate in order:
                if not fits(chosen) and self._may_take([*taken, *chosen, candidate], most_pods):
                    chosen.append(candidate)
            if fits(chosen):
                for spared in reversed(chosen.copy()):
                    if fits(others := [each for each in chosen if each is not spared]):
                        chosen = others
                options.append(chosen)
        return min(options, key=_harm, default=None)

    def _may_take(self, candidates: list[Candidate], most_pods: float) -> bool:
        needed = sum((each.budgets for each in candidates if each.budgets), Counter[str]())
        return sum(len(each.pods) for each in candidates) <= most_pods and not needed - self._budgets

    def _barred(
        self, pod: LivePod, placed: list[tuple[LivePod, str]], gone: set[str]
    ) -> set[tuple[str, str]]:
        """The labels of the nodes that anti-affinity rules out, whether the pod's own or another's."""
        others = (
            [(each, name) for name, there in self._on.items() for each in there]
            if pod.avoids
            else self._aloof
        )
        return {
            (key, self._nodes[name].labels[key])
            for other, name in (*others, *placed)
            if other.uid not in gone
            for key in (*pod.keeps_from(other), *other.keeps_from(pod))
            if key in self._nodes[name].labels
        }


def _fits(pod: LivePod, node: LiveNode, there: list[LivePod], withheld: Counter[str]) -> bool:
    return not any(pod.ports & each.ports for each in there) and all(
        amount + withheld[name] + sum(each.requests.get(name, 0) for each in there)
        <= node.allocatable.get(name, 0) + _SLACK
        for name, amount in pod.requests.items()
        if amount
    )
