"""Diagnoses a burst of Xid lines as a whole: what failed, who is to blame, and what to do."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from detectors.hardware.xid.catalog import (
    DIAGNOSE_MEMORY,
    RECOVERY_ACTIONS,
    SXIDS,
    UNLISTED,
    XIDS,
    Entry,
    Remedy,
)
from schemas.events import XidKind, xid_name
from schemas.incidents import Blame, GpuRef, Severity, XidTally, name_gpus
from schemas.text import counted, duration, listed
from schemas.vendors import NVIDIA

# Past this many different lines, an incident takes only those that call for a stronger remedy on their GPU.
MAX_TALLIES = 128
# These mostly report what another fault did, so they lead a burst only when nothing else can.
_CONSEQUENCES = {45, 154, 171, 172}
_CONSEQUENCES_OF_FAULTS = {74, 119, 120, *range(144, 151)}
_CAUSED_BY = re.compile(r"caused by previous Xid (\d{1,6})")
# Of the NVLink 5 errors that stop work, these are the link's or its firmware's own, and need a reset.
_LINK_FAILURES = (149, 150)
DRILL_NOTE = " (written from user space, so a drill or a forgery)."
_HARMLESS_NVLINK_BITS = 1 << 0 | 1 << 23 | 1 << 30

# Templates for `Vendor.advise`.
ACTIONS = {
    Remedy.NONE: "Nothing to do.",
    Remedy.TRACK: "Nothing to do now; have the hardware checked if it keeps coming back.",
    Remedy.RESET_WHEN_IDLE: "Reset the GPU when it is next idle (`{reset_gpu}`).",
    Remedy.INVESTIGATE: "Run `{bug_report}` now, and look the code up in NVIDIA's Xid catalog.",
    Remedy.RESTART_APP: "Restart the application; the GPU needs no reset.",
    Remedy.READ_NVLINK_LINE: "Find the error's own line with `sudo dmesg | grep Xid`. If it says Fatal, "
    "reset the GPU (`{reset_gpu}`); otherwise only restart any job that has failed.",
    Remedy.TELL_VENDOR: "The GPU can stay in service. Run `{bug_report}`, and send it to the vendor.",
    Remedy.FIX_VERSIONS: "Install host and guest vGPU drivers that match.",
    Remedy.CHECK_COOLING: "Check the node's fans and inlet temperature.",
    Remedy.RESET_IF_STUCK: "Restart the job, and reset the GPU (`{reset_gpu}`) if this repeats.",
    Remedy.RESET_AND_RESTART: "Stop the work on this GPU and reset it (`{reset_gpu}`). "
    "Restart the job afterwards.",
    Remedy.STOP_PEER_TRAFFIC: "Stop peer-to-peer traffic to this GPU, then read its recovery action again.",
    Remedy.RECOVER_IMEX: "Stop the jobs that share memory across nodes, and restart the IMEX domain.",
    Remedy.RESET_GPU: "Stop the work on this GPU and reset it (`{reset_gpu}`); reboot the node if "
    "that fails.",
    Remedy.RESET_WITH_PEERS: "Drain the node and reset this GPU with its NVLink peers (`{reset_all_gpus}`).",
    Remedy.DRAIN_AND_RESET: "Drain the node, then reset the GPU (`{reset_gpu}`).",
    Remedy.REBOOT_NODE: "Drain and reboot the node; contact the vendor if the fault returns.",
    Remedy.DIAGNOSE: DIAGNOSE_MEMORY,
    Remedy.CONTACT_VENDOR: "Drain the node, run `{bug_report}`, and contact the vendor.",
}


class Diagnosis(NamedTuple):
    severity: Severity
    blame: Blame
    remedy: Remedy
    cause: str
    gpus: tuple[GpuRef, ...]
    summary: str
    action: str


def severity_of(remedy: Remedy) -> Severity:
    if remedy >= Remedy.STOP_PEER_TRAFFIC:
        return Severity.CRITICAL
    return Severity.WARNING if remedy >= Remedy.INVESTIGATE else Severity.INFO


def read_line(kind: XidKind, code: int, text: str) -> Entry:
    """The catalog's entry, corrected by what this line's text adds."""
    if kind == "sxid":
        return SXIDS.get(code) or _unlisted_sxid(text)
    entry = XIDS.get(code, UNLISTED)
    if code == 45 and (cause := _CAUSED_BY.search(text)):
        return XIDS[int(cause[1])] if int(cause[1]) in _LINK_FAILURES else read_line(kind, int(cause[1]), "")
    if code == 154 and (verdict := re.search(r"\bto 0x([0-9a-fA-F]+)", text)):
        return entry._replace(remedy=RECOVERY_ACTIONS.get(int(verdict[1], 16), Remedy.INVESTIGATE))
    if code == 64 and "already pending" in text:
        return Entry("memory row already awaiting remap", "hardware", Remedy.RESET_GPU)
    if code in (94, 95) and "D-RST: Yes" in text:
        return entry._replace(remedy=Remedy.DRAIN_AND_RESET)
    if code == 94 and "RST: Yes" in text:
        return entry._replace(remedy=Remedy.RESET_GPU)
    if 144 <= code <= 150 and re.search(r"\bnon-?fatal\b", text, re.IGNORECASE):
        breaks_job = code == 145 and re.search("REMAP|SRC_TRACK", text)
        return Entry("non-fatal NVLink error", "hardware", Remedy.RESTART_APP if breaks_job else Remedy.TRACK)
    if 144 <= code <= 150 and not re.search(r"\bfatal\b", text, re.IGNORECASE):
        # As from the exporter's gauge. Over half of these errors' sub-codes call for nothing.
        return Entry("NVLink error of unknown severity", "hardware", Remedy.READ_NVLINK_LINE)
    if code == 74 and _only_harmless_bits(text):
        return Entry("harmless NVLink error", "hardware", Remedy.TRACK)
    return entry


def _unlisted_sxid(text: str) -> Entry:
    if text.startswith("Fatal"):
        return Entry("fatal error", "hardware", Remedy.REBOOT_NODE)
    if text.startswith(("Non-fatal", "Severity", "Data")):
        return Entry("non-fatal error", "hardware", Remedy.TRACK)
    return UNLISTED


def _only_harmless_bits(text: str) -> bool:
    first, *others = [int(word, 16) for word in re.findall(r"0x[0-9a-fA-F]+", text)] or [0]
    return first != 0 and not first & ~_HARMLESS_NVLINK_BITS and not any(others)


def _precedence(line: XidTally, entry: Entry) -> tuple[int, ...]:
    """Higher for the line that better explains the others."""
    consequence = line.kind == "xid" and cause_of(line) in _CONSEQUENCES
    secondary = line.kind == "sxid" or cause_of(line) in _CONSEQUENCES_OF_FAULTS
    severity = severity_of(entry.remedy)
    return (
        severity is not Severity.INFO and not consequence,
        severity.rank,
        not consequence,
        # An application's line must never hide the hardware's or the driver's.
        entry.blame != "application",
        not secondary,
        entry.remedy,
    )


def diagnose(lines: Sequence[XidTally], job: str | None) -> Diagnosis:
    """`lines` are in order of first appearance, so that of two equal causes the earlier leads."""
    # A cause's own line says more of it than the clean-up that names it.
    printed = {(line.device, line.code) for line in lines}
    lines = [
        replace(line, text="")
        if line.code != cause_of(line) and (line.device, cause_of(line)) in printed
        else line
        for line in lines
    ]
    read = [(line, entry_of(line)) for line in lines]
    lead, entry = max(read, key=lambda pair: _precedence(*pair))
    remedy = max(entry.remedy for _, entry in read)
    codes = {line.code for line in lines if line.kind == "xid" and line.device == lead.device}
    failing = max(
        (line for line in lines if line.device == lead.device), key=lambda line: line.memory_failures
    )
    if failing.memory_failures and remedy >= Remedy.RESET_GPU:
        remedy = max(remedy, Remedy.DIAGNOSE)
    if {48, 63} <= codes:
        remedy = max(remedy, Remedy.DRAIN_AND_RESET)
    severity = severity_of(remedy)

    rank = _precedence(lead, entry)[:-1]
    culprits = list(dict.fromkeys(line.device for line, own in read if _precedence(line, own)[:-1] == rank))
    blame = entry.blame
    if severity is Severity.CRITICAL and blame in ("application", "unknown"):
        # The driver has asked for recovery, which no application can be the whole reason for.
        blame = "driver"

    action = ACTIONS[remedy]
    if blame == "application" and remedy is Remedy.RESTART_APP:
        action += " If it repeats, run it under `compute-sanitizer` to find the faulty kernel."
    if failing.memory_failures and remedy < Remedy.DIAGNOSE:
        # A contained error leaves the GPU usable, so only the advice changes.
        action = DIAGNOSE_MEMORY
    if 172 in codes or (48 in codes and any(" cache" in line.text for line in lines)):
        action += (
            " The error is in SRAM: return the GPU if `nvidia-smi -q -d ECC` shows its threshold exceeded."
        )
    summary = _summary(lines, lead, entry, [gpu for gpu in culprits if _printed(lines, gpu, lead)], job)
    if failing.memory_failures:
        summary += f" The memory of GPU {lead.device.label} has now failed {failing.memory_failures} times."
    gpus = tuple(culprits) if lead.kind == "xid" else ()
    return Diagnosis(severity, blame, remedy, label(lead), gpus, summary, NVIDIA.advise(action, culprits))


def entry_of(line: XidTally) -> Entry:
    entry = read_line(line.kind, line.code, line.text)
    is_in_vain = line.memory_failures and Remedy.RESET_GPU <= entry.remedy < Remedy.DIAGNOSE
    return entry._replace(remedy=Remedy.DIAGNOSE) if is_in_vain else entry


def cause_of(line: XidTally) -> int:
    """Its code, or that of the Xid that it says it cleans up after."""
    cause = _CAUSED_BY.search(line.text) if (line.kind, line.code) == ("xid", 45) else None
    return int(cause[1]) if cause else line.code


def add_line(lines: tuple[XidTally, ...], line: XidTally) -> tuple[XidTally, ...]:
    remedy = entry_of(line).remedy
    for position, old in enumerate(lines):
        if old.device.pci != line.device.pci:
            continue
        # One device keeps one name through a burst, even if the inventory arrives in the middle of it.
        line = replace(line, device=old.device)
        if (old.code, label(old)) == (line.code, label(line)) and entry_of(old).remedy == remedy:
            named = old if old.process or not line.process else line
            merged = replace(
                old,
                count=old.count + line.count,
                last_at=max(old.last_at, line.last_at),
                injected=old.injected and line.injected,
                memory_failures=max(old.memory_failures, line.memory_failures),
                pid=named.pid,
                process=named.process,
            )
            return (*lines[:position], merged, *lines[position + 1 :])
    if len(lines) >= MAX_TALLIES and remedy <= max(
        (entry_of(old).remedy for old in lines if old.device == line.device), default=Remedy.RESET_AND_RESTART
    ):
        return lines
    return (*lines, line) if len(lines) < 2 * MAX_TALLIES or remedy > diagnose(lines, None).remedy else lines


def device_of(line: XidTally) -> GpuRef | None:
    """All NVSwitches of a node go together, as None."""
    return line.device if line.kind == "xid" else None


def needs_action(line: XidTally) -> bool:
    return entry_of(line).remedy >= Remedy.INVESTIGATE


def is_fixed_by_reset(lines: Sequence[XidTally]) -> bool:
    """Whether a reset or a reboot repairs the fault that these lines show."""
    return diagnose(lines, None).remedy < Remedy.DIAGNOSE


def by_device(lines: Sequence[XidTally]) -> dict[GpuRef | None, list[XidTally]]:
    found: dict[GpuRef | None, list[XidTally]] = defaultdict(list)
    for line in lines:
        found[device_of(line)].append(line)
    return found


def _printed(lines: Sequence[XidTally], device: GpuRef, like: XidTally) -> bool:
    return any(line.device == device and label(line) == label(like) for line in lines)


def label(line: XidTally) -> str:
    return xid_name(line.kind, cause_of(line))


def _summary(
    lines: Sequence[XidTally], lead: XidTally, entry: Entry, devices: list[GpuRef], job: str | None
) -> str:
    if lead.kind == "xid":
        where = name_gpus(devices)
    else:
        where = f"NVSwitch {listed([device.label for device in devices])} on {lead.device.node}"
    logged = label(lead) if lead.code == cause_of(lead) else f"that its work was stopped by {label(lead)}"
    summary = f"{where} logged {logged} ({entry.meaning})"
    # After a hardware or firmware fault, the process on the line is only whoever called next.
    named = next((line for line in (lead, *lines) if line.process), None)
    if named and entry.blame == "application":
        summary += f" in process {named.process}" + (f" (pid {named.pid})" if named.pid else "")
    if job:
        summary += f" under {job}"
    others: dict[str, None] = {}
    for line in lines:
        if line.kind == "xid" and line.device not in devices:
            others[f"{label(line)} on GPU {line.device.label}"] = None
        elif label(line) != label(lead):
            others[label(line)] = None
    if others:
        summary += f", along with {listed(list(others))}"
    if (count := sum(line.count for line in lines)) > 1:
        span_s = (max(line.last_at for line in lines) - min(line.first_at for line in lines)).total_seconds()
        summary += f": {counted(count, 'line')}" + (f" in {duration(span_s)}" if span_s >= 1 else "")
    return summary + (DRILL_NOTE if lead.injected else ".")
