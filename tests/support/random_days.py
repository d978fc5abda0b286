"""Seeded days in the life of a model fleet: spells of trouble, and what people and machines do meanwhile."""

import random

from tests.support import fault_kinds as kinds
from tests.support.messages import open_alerts
from tests.support.world import REBOOT_TAKES_S

TEAMS = ("vision", "speech", "search", "ads")
_LOAD = (kinds.HOT, kinds.LOCKED_CLOCK, kinds.POWER_BRAKE, kinds.POWER_CAP, kinds.THERMAL)
_COMING_AND_GOING = (*_LOAD, kinds.PCIE_REPLAYS, kinds.ECC_STORM, kinds.LOST, kinds.XID_94)
_FLEET_WIDE = (kinds.XID_79, kinds.XID_119, kinds.POWER_BRAKE, kinds.LOCKED_CLOCK, kinds.NVLINK_DOWN)
_ANY = (
    *(kinds.XID_79, kinds.XID_79, kinds.XID_48, kinds.XID_119, kinds.XID_64, kinds.XID_94, kinds.XID_109),
    *(kinds.XID_31, kinds.DRILL, kinds.LOST, kinds.UNCORRECTABLE, kinds.REMAP_PENDING, kinds.REMAP_FAILED),
    *(kinds.ECC_STORM, kinds.NVLINK_DOWN, kinds.PCIE_REPLAYS, *_LOAD),
)
_SPELL_S = 40 * 60


class RandomDays:
    def __init__(self, system, seed):
        self._system, self._world = system, system.world
        # What happens must not depend on what was sent, so that a seed is the same days for any version.
        self._random, self._people = random.Random(seed), random.Random(f"people {seed}")
        # Most trouble goes to a few GPUs, since faults hide behind others on the same hardware.
        self._unlucky = self._random.sample(list(self._world.nodes), 2)
        self._happenings = {
            self._fault: 12,
            self._coming_and_going: 1.5,
            self._fleet_wide: 1,
            self._replicas_fault: 0.7,
            self._crash: 1,
            self._job_trouble: 1.5,
            self._new_job: 2,
            self._reboot: 1,
            self._cordon: 1.5,
            self._spool: 1,
            self._outage: 1.5,
            self._restart: 1.5,
            self._person: 5,
            self._silence: 1.5,
        }

    def play(self, spells=5, happenings=12):
        for _ in range(spells):
            self._fill_free_nodes()
            self._system.run(self._seconds(20, 120))
            for _ in range(happenings):
                (happen,) = self._random.choices(list(self._happenings), self._happenings.values())
                self._world.after(self._random.randrange(_SPELL_S), happen)
            self._system.run(_SPELL_S + self._seconds(120, 600))
        self._system.run(hours=1)

    def _seconds(self, least_min, most_min):
        return self._random.randrange(least_min * 60, most_min * 60, 30)

    def _is_settled(self, name):
        node = self._world.nodes[name]
        return node.up and self._world.now_s - node.booted_s > 60

    def _node(self):
        names = self._unlucky if self._random.random() < 0.6 else self._world.nodes
        return self._random.choice([each for each in names if self._is_settled(each)] or [None])

    def _start_job(self, *names, gpus=None):
        if all(self._is_settled(each) and not self._world.nodes[each].cordon for each in names):
            team = self._random.choice(TEAMS)
            self._world.start_job(f"{team}-{self._random.choice('ab')}", team, *names, gpus=gpus)

    def _fill_free_nodes(self):
        nodes = self._world.nodes.values()
        for job in dict.fromkeys(job for node in nodes for job in node.jobs.values()):
            if job.state != "working":
                self._world.end_job(job)
        free = [each.name for each in nodes if not each.jobs]
        while free:
            shape, name = self._random.random(), free.pop()
            if shape < 0.25 and free:
                self._start_job(name, free.pop())
            elif shape < 0.5:
                self._start_job(name, gpus=(0, 1))
                self._start_job(name, gpus=(2, 3))
            elif shape < 0.93:
                self._start_job(name)

    def _can_have(self, name, gpu, kind):
        """Leaves out what no detector could tell apart, which docs/detectors.md doesn't promise."""
        node = self._world.nodes[name]
        others, job = [each.kind for each in node.faults_on(gpu)], node.jobs.get(gpu)
        if not self._is_settled(name) or kind in others or node.has(gpu, "unreadable"):
            return False
        if kind in (*_LOAD, kinds.XID_31, kinds.XID_94, kinds.XID_109) and not (
            job and job.state == "working"
        ):
            return False
        if kind in _LOAD:
            # Half of a job's GPUs must stay well, as the reference for the rest.
            slow = [
                fault
                for own, index in job.gpus
                for fault in self._world.nodes[own].faults_on(index)
                if fault.kind in _LOAD
            ]
            return not any(each in _LOAD for each in others) and 2 * (len(slow) + 1) <= len(job.gpus)
        if kind is kinds.NVLINK_DOWN and any(each.kind is kind for each in node.faults):
            return False
        return bool(kind.xid) or all(each.detectors != kind.detectors for each in others)

    def _fail(self, name, gpu, kind, lasts_s=None):
        if not (name and self._can_have(name, gpu, kind)):
            return
        stubborn = kind.effect == "unreadable" and not lasts_s and self._random.random() < 0.4
        fault = self._world.fail(name, gpu, kind, stubborn)
        if kind.effect and self._random.random() < 0.6:
            self._world.after(
                self._seconds(0, 12), self._world.end_job, self._world.nodes[name].jobs.get(gpu)
            )
        if lasts_s or kind in _LOAD:
            self._world.after(lasts_s or self._seconds(8, 180), self._world.mend, fault)
        elif kind.lasts_until != "moment":
            self._world.after(
                self._random.choice((self._seconds(5, 40), self._seconds(60, 600))), self._fix, fault
            )

    def _fix(self, fault, repair=False):
        """A reboot first, and a new card if that didn't help."""
        world, name = self._world, fault.node
        if fault not in world.nodes[name].faults:
            return
        if not (world.nodes[name].up or fault.gpu is None):
            world.after(600, self._fix, fault, repair)
            return
        if self._random.random() < 0.6:
            world.cordon(name)
            world.after(self._seconds(5, 45), world.uncordon, name)
        world.reboot(name, repair)
        world.after(self._seconds(46, 300), self._fix, fault, True)
        world.after(REBOOT_TAKES_S + self._seconds(2, 50), self._start_job, name)

    def _gpu(self):
        return self._random.choice((1, 1, 1, 0, 2, 3))

    def _fault(self):
        self._fail(self._node(), self._gpu(), self._random.choice(_ANY))

    def _coming_and_going(self):
        name, gpu, kind, start_s = self._node(), self._gpu(), self._random.choice(_COMING_AND_GOING), 0
        for _ in range(self._random.randint(2, 4)):
            lasts_s = kind.hold_s + self._seconds(1, 6)
            self._world.after(start_s, self._fail, name, gpu, kind, lasts_s)
            start_s += lasts_s + self._seconds(3, 80)

    def _fleet_wide(self):
        kind, start_s = self._random.choice(_FLEET_WIDE), 0
        longest_gap_s = self._random.choice((10, 90, 600))
        for name in self._random.sample(list(self._world.nodes), self._random.randint(3, 7)):
            self._world.after(start_s, self._fail, name, self._gpu(), kind)
            start_s += self._random.randint(1, longest_gap_s)

    def _replicas_fault(self):
        """Two runs of one workload have a bug, and then one of their GPUs has a fault of its own."""
        names = self._random.sample(list(self._world.nodes), 2)
        for name in filter(self._is_settled, names):
            self._world.start_job("search-serve", "search", name)
            self._world.after(self._seconds(1, 3), self._fail, name, 1, kinds.XID_31)
        self._world.after(self._seconds(4, 25), self._fail, names[1], 1, self._random.choice(_ANY))

    def _crash(self):
        if name := self._node():
            self._world.after(self._seconds(6, 90), self._fix, self._world.crash(name))

    def _job_trouble(self):
        name, gpu, trouble = self._node(), self._gpu(), self._random.choice(("hung", "idle", "leftover"))
        if name and trouble == "leftover":
            self._world.leave_process(name, gpu)
        elif name:
            self._world.set_job(self._world.nodes[name].jobs.get(gpu), trouble)
            self._world.watch(360)

    def _new_job(self):
        if name := self._node():
            self._start_job(name)

    def _reboot(self):
        if name := self._node():
            self._world.reboot(name)
            self._world.after(REBOOT_TAKES_S + 90, self._start_job, name)

    def _cordon(self):
        if name := self._node():
            self._world.cordon(name)
            self._world.after(self._seconds(10, 120), self._world.uncordon, name)

    def _spool(self):
        if name := self._node():
            self._world.disconnect(name)
            self._world.after(self._seconds(2, 30), self._world.reconnect, name)

    def _outage(self):
        self._system.outage(self._random.choice(("worker", "notify", "webhook")), self._seconds(1, 25))

    def _restart(self):
        if self._random.random() < 0.5:
            self._system.outage("worker", 0)
        else:
            self._system.restart_without_snapshot()

    def _person(self):
        """People act on what their channel shows, and only while that is up to date."""
        now_s = self._world.now_s
        if any(each.what == "outage" and each.end_s + 120 > now_s for each in self._world.periods):
            return
        if ids := list(open_alerts(self._system.platform)):
            action = self._people.choice(("acknowledged", "acknowledged", "resolved", "false_positive"))
            self._system.handle(self._people.choice(ids[-4:]), action)

    def _silence(self):
        conditions = {
            "node": self._random.choice(self._unlucky),
            "team": self._random.choice(TEAMS),
            "kind": self._random.choice(("xid", "throttling", "hang", "gpu_lost")),
        }
        field = self._random.choice(list(conditions))
        self._system.silence(self._seconds(15, 180), **{field: conditions[field]})
