"""What each Xid and SXid code means by itself, who is to blame, and what it calls for.

The starting point is NVIDIA's Xid catalog of October 2025 and the open driver's source. Where they
say only "follow a workflow", and for all blame, the entry is this project's judgement.
"""

from enum import IntEnum
from typing import NamedTuple

from schemas.incidents import Blame


class Remedy(IntEnum):
    """In rising order: a burst calls for the strongest remedy of any of its lines."""

    NONE = 0
    TRACK = 1
    RESET_WHEN_IDLE = 2
    INVESTIGATE = 3
    RESTART_APP = 4
    READ_NVLINK_LINE = 5
    TELL_VENDOR = 6
    FIX_VERSIONS = 7
    CHECK_COOLING = 8
    RESET_IF_STUCK = 9
    RESET_AND_RESTART = 10
    STOP_PEER_TRAFFIC = 11
    RECOVER_IMEX = 12
    RESET_GPU = 13
    RESET_WITH_PEERS = 14
    DRAIN_AND_RESET = 15
    REBOOT_NODE = 16
    DIAGNOSE = 17
    CONTACT_VENDOR = 18


class Entry(NamedTuple):
    meaning: str
    blame: Blame
    remedy: Remedy


UNLISTED = Entry("a code that is not in the catalog", "unknown", Remedy.INVESTIGATE)


def _table(*rows: tuple[str, str, Blame, Remedy]) -> dict[int, Entry]:
    table = {}
    for codes, meaning, blame, remedy in rows:
        for span in codes.split():
            first, _, last = span.partition("-")
            table.update(
                dict.fromkeys(range(int(first), int(last or first) + 1), Entry(meaning, blame, remedy))
            )
    return table


XIDS = _table(
    ("8", "channel time-out", "application", Remedy.RESTART_APP),
    ("11 25 32", "invalid command stream", "application", Remedy.RESTART_APP),
    ("13", "exception in a kernel", "application", Remedy.RESTART_APP),
    ("31", "illegal memory access", "application", Remedy.RESTART_APP),
    ("37 38", "error in the context-switch firmware", "driver", Remedy.NONE),
    ("39-41 70-72 75-77 85 126-135", "fault in a copy engine", "driver", Remedy.RESTART_APP),
    ("43", "work stopped after its own fault", "application", Remedy.NONE),
    ("44", "fault while switching context", "driver", Remedy.NONE),
    ("45", "clean-up after a stop or another error", "unknown", Remedy.NONE),
    ("46", "GPU time-out", "driver", Remedy.RESET_GPU),
    ("48", "uncorrectable ECC error", "hardware", Remedy.RESET_GPU),
    ("54", "no auxiliary power", "hardware", Remedy.CONTACT_VENDOR),
    (
        "60 68 82-84 86 88 89 96-105 139",
        "fault in a media or security engine",
        "application",
        Remedy.RESTART_APP,
    ),
    ("61", "breakpoint in the power controller", "driver", Remedy.RESET_IF_STUCK),
    ("62", "power controller stopped", "driver", Remedy.RESET_GPU),
    ("63", "memory row awaiting remap", "hardware", Remedy.RESET_WHEN_IDLE),
    ("64", "memory row could not be remapped", "hardware", Remedy.CONTACT_VENDOR),
    ("66 67", "illegal access from the driver", "driver", Remedy.NONE),
    ("69", "class error in the graphics engine", "application", Remedy.RESTART_APP),
    ("74", "NVLink error", "hardware", Remedy.RESET_WITH_PEERS),
    ("78", "vGPU failed to start", "driver", Remedy.FIX_VERSIONS),
    ("79", "fallen off the bus", "hardware", Remedy.REBOOT_NODE),
    ("80", "corrupt command stream", "application", Remedy.RESTART_APP),
    ("92", "high rate of corrected ECC errors", "hardware", Remedy.TRACK),
    ("93", "InfoROM wear limit reached", "unknown", Remedy.NONE),
    ("94", "contained memory error", "hardware", Remedy.RESTART_APP),
    ("95", "uncontained memory error", "hardware", Remedy.RESET_GPU),
    ("106 107", "test message", "unknown", Remedy.NONE),
    ("108", "bad remote address over NVLink", "application", Remedy.RESTART_APP),
    # NVIDIA's catalog resets the GPU, while its device plugin keeps the GPU in service. So it pages only with
    # the Xid 154 by which the driver asks for the reset.
    ("109", "context-switch time-out", "driver", Remedy.RESET_AND_RESTART),
    ("110", "security fault", "hardware", Remedy.RESET_GPU),
    ("119", "GSP firmware time-out", "driver", Remedy.RESET_GPU),
    ("120", "GSP firmware crash", "driver", Remedy.RESET_GPU),
    ("121", "error on the CPU-GPU link", "hardware", Remedy.TRACK),
    ("122-125", "flash or InfoROM failure", "hardware", Remedy.CONTACT_VENDOR),
    ("136", "NVLink failed to train", "hardware", Remedy.RESET_GPU),
    ("137", "peer access denied over NVLink", "application", Remedy.NONE),
    ("140", "unhandled ECC error", "hardware", Remedy.RESET_GPU),
    ("141", "error on the CUDA fast path", "driver", Remedy.NONE),
    ("142", "fault in the video encoder", "hardware", Remedy.CONTACT_VENDOR),
    ("143", "initialisation failure", "hardware", Remedy.RESET_GPU),
    ("144-150", "fatal NVLink error", "hardware", Remedy.RESET_GPU),
    ("151", "key rotation failure", "driver", Remedy.REBOOT_NODE),
    ("154", "recovery request from the driver", "unknown", Remedy.INVESTIGATE),
    ("155", "software-raised NVLink event", "driver", Remedy.RESET_GPU),
    ("156", "faulty unit retired", "hardware", Remedy.RESET_GPU),
    # For this and 161, the catalog calls for nothing at once.
    ("157", "faulty unit could not be retired", "hardware", Remedy.TELL_VENDOR),
    ("158", "fatal time-out", "hardware", Remedy.RESET_GPU),
    ("159", "error on the coherent link", "hardware", Remedy.INVESTIGATE),
    ("160", "memory channel retired", "hardware", Remedy.RESET_WHEN_IDLE),
    ("161", "memory channel could not be retired", "hardware", Remedy.TELL_VENDOR),
    ("162-165", "power smoothing notice", "unknown", Remedy.NONE),
    ("166 170", "error in NVLink encryption", "driver", Remedy.RESET_GPU),
    ("167", "fatal PCIe time-out", "hardware", Remedy.REBOOT_NODE),
    ("168", "less usable memory", "hardware", Remedy.CONTACT_VENDOR),
    ("169", "security controller stopped", "driver", Remedy.RESET_GPU),
    ("171", "uncorrectable DRAM error", "hardware", Remedy.RESET_GPU),
    ("172", "uncorrectable SRAM error", "hardware", Remedy.RESET_GPU),
    ("173", "CPU-GPU link down", "hardware", Remedy.REBOOT_NODE),
    ("174", "channel reset that ends the process", "application", Remedy.RESTART_APP),
    ("175", "hang in the memory subsystem", "hardware", Remedy.RESET_GPU),
    ("176", "correctable PCIe errors", "hardware", Remedy.TRACK),
)

SXIDS = _table(
    (
        "11012 11021-11023 12021 12023 15008 15011 19049 19055 19057 19059 19062 19065 19068 19071 "
        "24001-24003",
        "corrected ECC error",
        "hardware",
        Remedy.NONE,
    ),
    ("20001 20009 20012", "noisy link", "hardware", Remedy.TRACK),
    ("22013", "interrupt from the link controller", "unknown", Remedy.NONE),
    ("11004", "fabric access violation", "driver", Remedy.REBOOT_NODE),
    # Printed as Non-fatal, but traffic stalls.
    ("12028", "egress privilege error", "driver", Remedy.REBOOT_NODE),
    ("19084", "link heartbeat missed", "hardware", Remedy.REBOOT_NODE),
    ("20034", "link down", "hardware", Remedy.REBOOT_NODE),
    ("24007", "unanswered request", "hardware", Remedy.REBOOT_NODE),
    (
        "11001 11009 11013 11018-11020 12001 12002 12022 12024-12027 12030-12032 14017 15001 15006 15009 "
        "15010 15012 15013 19047 19048 19054 19056 19058 19060 19061 19063 19064 19066 19067 19069 19070 "
        "22012 24004-24006",
        "fatal error on a port",
        "hardware",
        Remedy.REBOOT_NODE,
    ),
    ("12020 22003 22011 23001-23017", "fatal error across the fabric", "hardware", Remedy.CONTACT_VENDOR),
    ("10003", "unhandled interrupt", "driver", Remedy.REBOOT_NODE),
    ("10004", "thermal slowdown", "hardware", Remedy.CHECK_COOLING),
    ("10005", "thermal slowdown over", "hardware", Remedy.NONE),
    ("10006", "thermal shutdown", "hardware", Remedy.CONTACT_VENDOR),
    ("26001-26008", "switch firmware failure", "driver", Remedy.REBOOT_NODE),
)

# The uncorrectable memory errors. The first four each report an error, and 94 and 95 whom it hit.
NEW_MEMORY_ERRORS = {48, 140, 171, 172}
MEMORY_FAILURES = {*NEW_MEMORY_ERRORS, 94, 95}
FAILING_MEMORY = "failing memory"
# The GPU has lost its link to the host, which no workload can cause either.
BUS_FAILURES = {79, 167, 173}
FAILING_BUS = "failing bus link"
INSPECT_HARDWARE = (
    "Keep the node drained, because reboots haven't mended it. Have the card, its slot, its power supply and "
    "its cooling inspected, and ask the vendor to replace the card if they are sound."
)
DIAGNOSE_MEMORY = (
    "Keep this GPU out of service. Drain the node, run `{diagnose}` and `{bug_report}`, and contact "
    "the vendor."
)

# Xid 154 names the driver's own verdict. Its labels have been renamed, so the number decides.
RECOVERY_ACTIONS = {
    0: Remedy.NONE,
    1: Remedy.RESET_GPU,
    2: Remedy.REBOOT_NODE,
    3: Remedy.STOP_PEER_TRAFFIC,
    4: Remedy.DRAIN_AND_RESET,
    5: Remedy.RECOVER_IMEX,
    6: Remedy.RESET_GPU,
    7: Remedy.REBOOT_NODE,
}
RESETS = (Remedy.RESET_GPU, Remedy.RESET_WITH_PEERS, Remedy.DRAIN_AND_RESET)
