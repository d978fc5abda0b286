"""amdgpu's messages, as `analyze` finds them in saved logs."""

import re

import pytest

from tests.collectors.kernel.faults.test_saved_logs import FATAL, journal
from tests.support.amd import NVIDIA_WORDS
from tests.support.commands import analyze, run
from tests.support.scenarios import Scenario

GPU, PEER = "0000:3b:00", "0000:5e:00"


def said(text, gpu=GPU):
    return f"amdgpu {gpu}.0: amdgpu: {text}"


def counted(count, block, gpu=GPU):
    return said(
        f"{{3}}socket: 0, die: 1, {count} uncorrectable hardware errors detected in {block} block", gpu
    )


RESET = said("GPU reset begin!")
TIMEOUT = "ring comp_1.1.0 timeout, signaled seq=69, emitted seq=72"
PAGE_FAULT = "[gfxhub0] no-retry page fault (src_id:0 ring:24 vmid:3 pasid:32770"
HARDWARE = "uncorrectable hardware error", "critical"
FAULTS = {
    "new errors": ([counted("2 new", "umc"), counted(2, "total in umc"), RESET], *HARDWARE),
    "an older driver's count": ([counted(1, "gfx"), counted(1, "gfx")], *HARDWARE),
    "peers lose their links": (
        [
            said("{1}uncorrectable hardware error(ERREVENT_ATHUB_INTERRUPT) detected!"),
            counted("1 new", "xgmi_wafl", PEER),
        ],
        *HARDWARE,
    ),
    "a link alone": ([counted("1 new", "xgmi_wafl")], *HARDWARE),
    "poison": ([said("GPU reset for gfx RAS poison consumption is issued!")], *HARDWARE),
    "bad pages": (
        [counted("1 new", "umc"), said("Saved bad pages 176 reaches threshold value 128")],
        *("too many bad memory pages", "critical"),
    ),
    "heat": (
        [said("ERROR: GPU over temperature range(SW CTF) detected!")],
        "critical temperature",
        "critical",
    ),
    "off the bus": ([RESET, said("device lost from bus!")], "GPU lost from the bus", "critical"),
    "failed reset": ([said(TIMEOUT), RESET, said("GPU reset(2) failed")], "GPU reset failed", "critical"),
    "timeout": ([said(TIMEOUT), RESET, said("GPU reset(2) succeeded!")], "GPU work timed out", "warning"),
    "an older kernel's timeout": (
        [f"[drm:amdgpu_job_timedout [amdgpu]] *ERROR* {TIMEOUT}", RESET],
        *("GPU work timed out", "warning"),
    ),
    "a hung compute queue": (
        [said("qcm fence wait loop timeout expired"), RESET],
        *("GPU work timed out", "warning"),
    ),
    "an older kernel's hung queue": (
        ["amdgpu: qcm fence wait loop timeout expired", "amdgpu: Failed to evict process queues", RESET],
        *("GPU work timed out", "warning"),
    ),
    "a hung scheduler": (
        [said("MES might be in unrecoverable state, issue a GPU reset"), RESET],
        *("GPU work timed out", "warning"),
    ),
    "a reset that ends badly": (
        [RESET, said("GPU reset end with ret = -62")],
        "GPU reset failed",
        "critical",
    ),
    "a fault that was retried": ([said(PAGE_FAULT.replace("no-", "") + ")")], "GPU page fault", "info"),
    "no start": ([said("Fatal error during GPU init")], "GPU failed to start", "critical"),
    "no probe": ([f"amdgpu: probe of {GPU}.0 failed with error -22"], "GPU failed to start", "critical"),
    "PCIe": ([f"amdgpu {GPU}.0: {FATAL}"], "fatal PCIe error", "critical"),
    "mild PCIe": (
        [f"amdgpu {GPU}.0: {FATAL.replace('Fatal', 'Non-Fatal')}"],
        "uncorrectable PCIe error",
        "warning",
    ),
    "page fault": ([said(f"{PAGE_FAULT})")], "GPU page fault", "info"),
    "named page fault": (
        [said(f"{PAGE_FAULT}, for process python3 pid 7 thread x pid 7)")],
        "GPU page fault",
        "info",
    ),
}


@pytest.fixture
def log(tmp_path):
    return tmp_path / "kern.log"


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_one_incident_on_its_gpu_with_amds_commands(name, log):
    lines, cause, severity = FAULTS[name]
    log.write_text(journal(*lines))
    (incident,) = analyze(log)["incidents"]
    assert (incident["cause"], incident["severity"]) == (cause, severity)
    assert [gpu["pci"] for gpu in incident["gpus"]] == [GPU]
    assert "amdgpu" in incident["first_command"]
    assert not re.search(NVIDIA_WORDS, re.sub(r"file:\S+", "", run("analyze", log).stdout))


def test_lines_that_show_no_new_fault_are_none(log):
    log.write_text(
        journal(
            *(counted(4, "total in umc"), counted(0, "gfx"), RESET, said("GPU reset(1) succeeded!")),
            said("socket: 0, die: 0, 9 new correctable hardware errors detected in umc block"),
            said("ring gfx timeout, but soft recovered"),
            f"bash[77]: {counted('1 new', 'umc')}",
        )
    )
    assert analyze(log)["incidents"] == []


def test_a_processors_own_graphics_is_no_fault_of_an_nvidia_node(log, tmp_path):
    log.write_text(journal(said(TIMEOUT)).replace("2026-09-07T09:00", "2026-03-02T09:02"))
    (table := tmp_path / "gpus.csv").write_text(Scenario(5).csv())
    assert analyze(log, table, "--gpu-model", "H100", "--node", "n1")["incidents"] == []
