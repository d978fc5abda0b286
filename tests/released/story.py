"""Two simulated hours that leave an incident of most kinds open. `make.py` stored them with released code."""

from tests.support import fault_kinds as kinds
from tests.support.world import World

LASTS_S = 135 * 60
SPARE = "n22"
_ROLL_OUT, _REMAPS = ([f"n{number}" for number in range(first, first + 5)] for first in (5, 10))
_LIFE_S, _RESTART_S = 120, 300


class Story:
    def __init__(self):
        self.world = world = World(22)
        self._crash_looping = True
        world.start_job("pretrain", "vision", "n1", "n2")
        for name in list(world.nodes)[2:]:
            if name != "n19":
                world.start_job(f"train-{name}", f"team-{name}", name)

        def at(minute, action, *arguments):
            world.after(minute * 60, action, *arguments)

        for minute in (5, 40, 75):
            at(minute - 3, world.start_job, f"tune-{minute}", "speech", "n20")
            at(minute, world.fail, "n20", 2, kinds.XID_94)
        at(20, world.fail, "n1", 1, kinds.XID_79)
        at(25, world.fail, "n3", 0, kinds.XID_48)
        at(30, world.fail, "n4", 3, kinds.XID_64)
        for number, (driver, memory) in enumerate(zip(_ROLL_OUT, _REMAPS, strict=True)):
            at(45 + number / 2, world.fail, driver, 1, kinds.XID_119)
            at(50 + number / 2, world.fail, memory, 1, kinds.REMAP_PENDING)
        at(65, world.reboot, _REMAPS[0])
        at(60, world.fail, "n15", 0, kinds.LOCKED_CLOCK)
        at(60, world.fail, "n15", 2, kinds.POWER_CAP)
        at(75, world.fail, "n16", 1, kinds.UNCORRECTABLE)
        at(70, world.crash, "n17")
        at(70, world.leave_process, "n18", 0)
        at(60, world.set_job, world.nodes["n21"].jobs[0], "idle")
        at(90, self._start_and_crash)

    def _start_and_crash(self):
        if self._crash_looping:
            world = self.world
            job = world.start_job("broken", "ads", "n19", gpus=[0])
            world.set_job(job, "idle")
            world.watch(_RESTART_S)
            world.after(_LIFE_S, world.end_job, job)
            world.after(_RESTART_S, self._start_and_crash)

    def write_log(self):
        """The log of those hours, with nobody reading it."""
        world = self.world
        while world.next_s <= LASTS_S:
            world.now_s = world.next_s
            world.step()

    def repair(self):
        self._crash_looping = False
        for name in self.world.nodes:
            if name == "n20":
                self.world.replace_card(name, 2)
            else:
                self.world.reboot(name, repair=True)
