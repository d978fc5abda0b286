"""A model fleet that knows the truth about its faults. Times are in seconds from its start."""

import heapq
import itertools
import math
from dataclasses import dataclass, field
from typing import NamedTuple

from tests.support.fault_kinds import DRILL, NODE_DOWN, UNUSED_NODE_DOWN, Kind
from tests.support.telemetry import Telemetry

REBOOT_TAKES_S = 120
BOOTING_S = 600
# Time for a timer that starts at detection, such as a five-minute refresh, to run out under fine steps.
_AFTER_HOLD_S = 90


@dataclass(eq=False)
class Job:
    workload: str
    team: str
    run: str
    gpus: list[tuple[str, int]]
    state: str = "working"


@dataclass(eq=False)
class Fault:
    kind: Kind
    node: str
    # None for a whole node.
    gpu: int | None
    start_s: float
    end_s: float = math.inf
    survives_reboot: bool = False
    # Whether the driver has stopped listing the GPU, as it does after a reboot that didn't help.
    unlisted: bool = False
    # When its Xid line reached the log, and each fine sample that showed it in time to be judged.
    logged_s: float | None = None
    shown_s: list[float] = field(default_factory=list)
    # The work that it has met.
    jobs: list[Job] = field(default_factory=list)

    def __str__(self):
        return f"{self.kind.name} on {self.node}" + (f" GPU {self.gpu}" if self.gpu is not None else "")


@dataclass(eq=False)
class Period:
    """What happened, to which node, work or incident, and for how long."""

    what: str
    subject: str
    start_s: float
    end_s: float = math.inf


@dataclass(eq=False)
class Node:
    name: str
    # How many cards each slot has had, which tells their UUIDs apart.
    cards: list[int]
    boots: int = 0
    booted_s: float = -86_400
    up: bool = True
    cordon: Period | None = None
    spooling: bool = False
    faults: list[Fault] = field(default_factory=list)
    jobs: dict[int, Job] = field(default_factory=dict)
    # By GPU, the process that holds memory there with no job.
    leftovers: dict[int, int] = field(default_factory=dict)

    def faults_on(self, gpu):
        return [each for each in self.faults if each.gpu == gpu]

    def has(self, gpu, *effects):
        return any(each.kind.effect in effects for each in self.faults_on(gpu))


class Note(NamedTuple):
    time_s: float
    # Empty for what concerns every node.
    node: str
    text: str


class World:
    def __init__(self, nodes=8, gpus=4, kubernetes=True):
        self.now_s = 0.0
        self.gpus = gpus
        self.nodes = {f"n{number}": Node(f"n{number}", [0] * gpus) for number in range(1, nodes + 1)}
        self.faults, self.periods, self.notes = [], [], []
        self.telemetry = Telemetry(self, kubernetes)
        self._agenda, self._numbers = [], itertools.count(1)

    def after(self, seconds, action, *arguments):
        heapq.heappush(self._agenda, (self.now_s + seconds, next(self._numbers), action, arguments))

    @property
    def next_s(self):
        return min(self._agenda[0][0] if self._agenda else math.inf, self.telemetry.next_s)

    def step(self):
        """Do all that is due now."""
        while self._agenda and self._agenda[0][0] <= self.now_s:
            *_, action, arguments = heapq.heappop(self._agenda)
            action(*arguments)
        self.telemetry.send()

    def note(self, node, text):
        self.notes.append(Note(self.now_s, node, text))

    def begin(self, what, subject, lasts_s=math.inf):
        self.periods.append(period := Period(what, subject, self.now_s, self.now_s + lasts_s))
        return period

    def watch(self, seconds=_AFTER_HOLD_S):
        """Take fine samples for long enough to detect whatever is wrong now."""
        holds_s = (fault.kind.hold_s for node in self.nodes.values() for fault in node.faults)
        self.telemetry.sample_finely(max(holds_s, default=0) + seconds)

    def _change(self, name, text, watch_s=30):
        """Call this first, so that the last sample before the change is a fine one."""
        self.telemetry.sample_finely(watch_s)
        self.telemetry.restate(name)
        self.note(name, text)
        return self.nodes[name]

    def start_job(self, workload, team, *nodes, gpus=None):
        """It takes the place of any job that has those GPUs."""
        held = [(name, gpu) for name in nodes for gpu in (range(self.gpus) if gpus is None else gpus)]
        job = Job(workload, team, f"{workload}-{next(self._numbers)}", held)
        for name, gpu in held:
            self.end_job(self.nodes[name].jobs.get(gpu))
        for name in nodes:
            self._change(name, f"{job.run} of team {team} starts on GPUs {[g for n, g in held if n == name]}")
        for name, gpu in held:
            node = self.nodes[name]
            node.jobs[gpu] = job
            node.leftovers.pop(gpu, None)
            for fault in node.faults_on(gpu):
                fault.jobs.append(job)
                if fault.kind.effect == "stops work":
                    self.telemetry.log_xid(fault)
        if any(self.nodes[name].has(gpu, "stops work", "unreadable") for name, gpu in held):
            self.set_job(job, "hung")
        return job

    def set_job(self, job, state):
        """`working`, `hung`, `idle` or `ended`."""
        if job is None or job.state in (state, "ended"):
            return
        for name in dict.fromkeys(name for name, _ in job.gpus):
            self._change(name, f"{job.run} is {state}")
        job.state = state
        for name, gpu in job.gpus:
            for fault in self.nodes[name].faults_on(gpu):
                if fault.kind.lasts_until == "work stops":
                    self.mend(fault)
            if state == "ended":
                del self.nodes[name].jobs[gpu]

    def end_job(self, job):
        self.set_job(job, "ended")

    def leave_process(self, name, gpu):
        """Ends the GPU's job, one of whose processes keeps its memory."""
        self.end_job(self.nodes[name].jobs.get(gpu))
        node = self._change(name, f"a process is left on GPU {gpu}", 720)
        node.leftovers[gpu] = 4000 + next(self._numbers)

    def fail(self, name, gpu, kind, survives_reboot=False):
        fault = Fault(kind, name, gpu, self.now_s, survives_reboot=survives_reboot)
        node = self._change(name, f"FAULT {fault}", kind.hold_s + _AFTER_HOLD_S)
        jobs = [job for index, job in node.jobs.items() if gpu in (None, index)]
        fault.jobs = jobs
        self.faults.append(fault)
        if kind.xid:
            self.telemetry.log_xid(fault, injected=kind is DRILL)
        if kind.lasts_until == "moment":
            fault.end_s = self.now_s
        else:
            node.faults.append(fault)
        if kind.effect or gpu is None:
            for job in jobs:
                self.set_job(job, "hung")
        return fault

    def crash(self, name):
        """The node is down until it is rebooted."""
        node = self.nodes[name]
        self.reconnect(name)
        fault = self.fail(name, None, NODE_DOWN if node.jobs else UNUSED_NODE_DOWN)
        # A long step is a gap in the whole log, after which no one node's silence means anything.
        self.watch(900)
        node.up = False
        return fault

    def drop_rows(self, name, seconds):
        """It is well, but nothing that it says in that time is kept."""
        node = self._change(name, f"goes quiet for {seconds} s", 330)
        node.up = False
        self.after(seconds, self._speak_again, name)

    def _speak_again(self, name):
        self._change(name, "speaks again", 60).up = True

    def mend(self, fault):
        if fault in self.nodes[fault.node].faults:
            self._change(fault.node, f"over: {fault}").faults.remove(fault)
            fault.end_s = self.now_s

    def reboot(self, name, repair=False):
        """With `repair`, each card that a reboot wouldn't mend is replaced."""
        self.reconnect(name)
        node = self._change(name, "is shut down" + " for repair" * repair, REBOOT_TAKES_S + 180)
        for job in list(node.jobs.values()):
            self.end_job(job)
        node.up, node.leftovers = False, {}
        self.begin("reboot", name, REBOOT_TAKES_S + BOOTING_S)
        self.after(REBOOT_TAKES_S, self._boot, name, repair)

    def _boot(self, name, repair):
        node = self._change(name, "has booted", 180)
        node.up, node.boots, node.booted_s = True, node.boots + 1, self.now_s
        for fault in list(node.faults):
            stays = fault.survives_reboot or fault.kind.lasts_until == "replacement"
            if stays and repair:
                node.cards[fault.gpu] += 1
            elif stays:
                fault.unlisted = fault.kind.effect == "unreadable"
                continue
            self.mend(fault)
        if node.faults:
            self.after(BOOTING_S, self.watch, 420)

    def replace_card(self, name, gpu):
        self.reboot(name, repair=True)
        self.nodes[name].cards[gpu] += 1

    def cordon(self, name):
        node = self._change(name, "is cordoned")
        node.cordon = node.cordon or self.begin("cordon", name)

    def uncordon(self, name):
        node = self._change(name, "is uncordoned")
        if node.cordon:
            node.cordon.end_s, node.cordon = self.now_s, None
        if node.faults:
            self.watch(420)

    def disconnect(self, name):
        """Its collector can't reach the broker, and spools."""
        self._change(name, "loses the broker", 330).spooling = True

    def reconnect(self, name):
        if self.nodes[name].spooling:
            self._change(name, "reaches the broker again").spooling = False
            self.telemetry.drain(name)
            self.watch()

    def join(self, name, spooling=False):
        self.telemetry.sample_finely(30)
        self.nodes[name] = Node(name, [0] * self.gpus, booted_s=self.now_s - 60, spooling=spooling)
        self._change(name, "joins the cluster")
