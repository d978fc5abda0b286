"""Has Slurm reboot the node with its RebootProgram."""

from collectors.slurm.nodes import states_of
from sinks.database.repair_log import Repair
from warpvane.control.repair.runners.runner import Outcome
from warpvane.control.repair.slurm import REBOOT_STATES, Slurm, reason_for, slurm_command


class SlurmReboot:
    name = "Slurm's RebootProgram"

    def __init__(self, slurm: Slurm, repair: Repair) -> None:
        self._slurm, self._node = slurm, repair.scheduler_name
        # Slurm sets the reason with the request and adds to it later, so it shows that the request was made.
        self._reason = f"{reason_for(repair)}, rebooting"

    def outcome(self, has_begun: bool) -> Outcome:
        node = self._slurm.records[self._node]
        if not node.reason.startswith(self._reason):
            return Outcome("absent")
        if REBOOT_STATES.intersection(states_of(node)):
            return Outcome("running")
        if "reboot complete" in node.reason:
            return Outcome("succeeded")
        return Outcome("failed", "was cancelled, or outlasted ResumeTimeout")

    def start(self, timeout_s: int) -> None:
        self._slurm.check_unchanged(self._node)
        # With no next state, Slurm would put the node back in service unchecked.
        slurm_command("scontrol", "reboot", "nextstate=DOWN", f"reason={self._reason}", self._node)

    def stop(self, is_node_gone: bool = False) -> None:
        if is_node_gone:
            return
        node = self._slurm.records[self._node]
        is_ours = node.reason.startswith(self._reason)
        # Under another reason, the request may be a person's.
        if "REBOOT_REQUESTED" in states_of(node) and (is_ours or not node.reason):
            slurm_command("scontrol", "cancel_reboot", self._node)
