"""Faults that have no Xid, as `analyze` finds them in saved logs."""

import json

import pytest

from tests.support.commands import analyze, run
from tests.support.scenarios import Scenario

GPU, OTHER = "0000:3b:00", "0000:5e:00"
FATAL = "PCIe Bus Error: severity=Uncorrected (Fatal), type=Transaction Layer, (Requester ID)"
NEW_FATAL = FATAL.replace("Uncorrected", "Uncorrectable")
PORT = "pcieport 0000:3a:02.0"
NO_RECOVERY = f"nvidia {GPU}.0: AER: can't recover (no error_detected callback)"
AT_BOOT = [f"pci {GPU}.0: [10de:2330] type 00 class 0x030200", "pci 0000:3a:02.0: PCI bridge to [bus 3b-3c]"]
INIT_FAILED = f"NVRM: GPU {GPU}.0: RmInitAdapter failed! (0x62:0x65:1859)"
SMI_ERROR = "Failed to initialize NVML: Driver/library version mismatch\nNVML library version: 550.90\n"
UNIT = "systemd[1]: nvidia-fabricmanager.service"
KILLED = [f"{UNIT}: Main process exited, code=killed, status=9/KILL", f"{UNIT}: Failed with result 'signal'."]
NOT_STARTED = [
    f"{UNIT}: Control process exited, code=exited, status=1/FAILURE",
    f"{UNIT}: Failed with result 'exit-code'.",
    "systemd[1]: Failed to start NVIDIA fabric manager service.",
]
STARTING = "systemd[1]: Starting NVIDIA fabric manager service..."
STARTED = "systemd[1]: Started nvidia-fabricmanager.service - NVIDIA fabric manager service."
NOTHING_TO_DO = (
    "nv-fabricmanager[77]: request to query NVSwitch device information failed [NV_WARN_NOTHING_TO_DO]"
)
SXID = "detected NVSwitch {} error {} on fid 0 on NVSwitch pci bus id 00000000:87:00.0 physical id 3 port 33"


def journal(*lines, step_s=1):
    def tagged(line):
        return line if "]: " in line[:40] and "Hardware" not in line else f"kernel: {line}"

    times = (divmod(step_s * n, 60) for n in range(len(lines)))
    return "".join(
        f"2026-09-07T09:{minute:02}:{second:02}+0000 n1 {tagged(line)}\n"
        for (minute, second), line in zip(times, lines, strict=True)
    )


def firmware(severity, port_type, address, vendor, bus="00"):
    fields = (
        f"event severity: {severity}",
        f" Error 0, type: {severity}",
        "  section_type: PCIe error",
        f"  port_type: {port_type}, a port",
        f"  device_id: {address}",
        f"  secondary_bus: 0x{bus}",
        f"  vendor_id: {vendor}, device_id: 0x2330",
    )
    return [f"{{1}}[Hardware Error]: {field}" for field in fields]


def aer_status(device, status):
    return [
        f"{device}: AER: aer_status: {status}, aer_mask: 0x00000000",
        f"{device}: AER: aer_uncor_severity: 0x00462030",
    ]


def mismatch(client, module):
    return [
        "NVRM: API mismatch: the client 'python3' (pid 41)",
        f"NVRM: has the version {client}, but this kernel module has",
        f"NVRM: the version {module}.  Please make sure that this",
    ]


@pytest.fixture
def alerts(write):
    def found(text):
        incidents = analyze(write(text, "node.log"))["incidents"]
        return [each for each in incidents if each["alerted_at"]]

    return found


PCIE = "fatal PCIe error", "critical", "hardware", [GPU]
PCIE_WARNING = "uncorrectable PCIe error", "warning", "hardware", [GPU]
DOWN = "Fabric Manager down", "critical", "driver", []
NO_START = "GPU failed to start", "critical", "hardware", [GPU]
UNFIT = "driver unfit for the GPU", "critical", "driver", [GPU]
ANNOUNCED = f"NVRM: The NVIDIA GPU {GPU}.0 (PCI ID: 10de:2b85)"
NOT_ATTACHED = f"NVRM: GPU {GPU}.0: RmInitAdapter failed! (0x22:0x56:894)"
PROBE_FAILED = [
    f"nvidia: probe of {GPU}.0 failed with error -1",
    "NVRM: The NVIDIA probe routine failed for 1 device(s).",
]
BAD_REGION = "NVRM: This PCI I/O region assigned to your NVIDIA device is invalid:"
NOT_PROBED = "NVRM: The NVIDIA probe routine was not called for 1 device(s)."
LEGACY = "NVRM:  supported through the NVIDIA 470.xx Legacy drivers. Please"
FAULTS = {
    "can't attach": (["NVRM: osInitNvMapping: *** Cannot attach gpu", NOT_ATTACHED], NO_START),
    "needs the open modules": (
        [
            ANNOUNCED,
            "NVRM: installed in this system requires use of the NVIDIA open kernel modules.",
            NOT_ATTACHED,
        ],
        UNFIT,
    ),
    "unsupported": (
        [ANNOUNCED, "NVRM: installed in this system is not supported by the", *PROBE_FAILED],
        UNFIT,
    ),
    "unsupported, as one record": (
        [ANNOUNCED + "\\x0aNVRM: installed in this system is not supported by open\\x0aNVRM: nvidia.ko"],
        UNFIT,
    ),
    "legacy": ([LEGACY, "NVRM: No NVIDIA GPU found."], (*UNFIT[:3], [])),
    "no BAR": (
        [BAD_REGION, f"NVRM: BAR1 is 0M @ 0x0 (PCI:{GPU}.0)", *PROBE_FAILED],
        ("no PCI address space", "critical", "driver", [GPU]),
    ),
    "no BAR, new wording": (
        [BAD_REGION, f"nvidia {GPU}.0: probe with driver nvidia failed with error -1"],
        ("no PCI address space", "critical", "driver", [GPU]),
    ),
    "probe": (PROBE_FAILED, NO_START),
    "probe, cut by grep": (PROBE_FAILED[1:], (*NO_START[:3], [])),
    "power cable": (
        [f"NVRM: GPU {GPU}.0: GPU does not have the necessary power cables connected.", INIT_FAILED],
        ("power cable missing", "critical", "hardware", [GPU]),
    ),
    "nouveau": (
        [f"NVRM: GPU {GPU}.0 is already bound to nouveau.", NOT_PROBED],
        ("GPU held by another driver", "critical", "driver", [GPU]),
    ),
    "off the bus at the probe": (
        [ANNOUNCED, "NVRM: installed in this system has", "NVRM: fallen off the bus", *PROBE_FAILED],
        ("Xid 79", "critical", "hardware", [GPU]),
    ),
    "start": (
        [INIT_FAILED, f"NVRM: GPU {GPU}.0: rm_init_adapter failed, device minor number 2"] * 3,
        ("GPU failed to start", "critical", "hardware", [GPU]),
    ),
    "start, at a boot": (
        ["NVRM: loading NVIDIA UNIX Open Kernel Module", "Linux version 6.8.0", INIT_FAILED],
        ("GPU failed to start", "critical", "hardware", [GPU]),
    ),
    "start, two GPUs": (
        [INIT_FAILED, INIT_FAILED.replace(GPU, OTHER)],
        ("GPU failed to start", "critical", "hardware", [GPU, OTHER]),
    ),
    "start, old driver": (
        ["NVRM: RmInitAdapter failed! (0x26:0xffff:1113)"],
        ("GPU failed to start", "critical", "hardware", []),
    ),
    "no firmware": (
        [INIT_FAILED.replace("0x62", "0x61")],
        ("driver unfit for the GPU", "critical", "driver", [GPU]),
    ),
    "AER on the GPU": ([f"nvidia {GPU}.0: {FATAL}"], PCIE),
    "AER, new wording": ([f"nvidia {GPU}.0: AER: {NEW_FATAL}"], PCIE),
    "AER on the bridge": ([f"{PORT}: {FATAL}", NO_RECOVERY], PCIE),
    "AER, old kernel": ([f"{PORT}: {FATAL}", f"nvidia {GPU}.0: device has no AER-aware driver"], PCIE),
    "AER on a bridge known from the boot": ([*AT_BOOT, f"{PORT}: {NEW_FATAL}"], PCIE),
    "AER on a GPU with no driver": (
        [f"vfio-pci {GPU}.0: {FATAL}", f"vfio-pci {GPU}.0:   device [10de:2330] error status/mask=0/0"],
        PCIE,
    ),
    "AER, not fatal": ([f"{PORT}: {FATAL.replace('Fatal', 'Non-Fatal')}", NO_RECOVERY], PCIE_WARNING),
    "containment": ([*AT_BOOT, f"{PORT}: DPC: containment event, status:0x1f01 source:0x0000"], PCIE),
    "firmware, GPU": (firmware("fatal", 0, f"{GPU}.0", "0x10de"), PCIE),
    "firmware, root port": ([AT_BOOT[0], *firmware("fatal", 4, "0000:3a:02.0", "0x8086", "3b")], PCIE),
    "firmware, fatal bit": (aer_status(f"nvidia {GPU}.0", "0x00000020"), PCIE),
    "firmware, other bit": (aer_status(f"nvidia {GPU}.0", "0x00004000"), PCIE_WARNING),
    "discovery": (
        [
            "NVRM: knvlinkUpdatePostRxDetectLinkMask_IMPL: Failed to update Rx Detect Link mask!",
            "NVRM: knvlinkDiscoverPostRxDetLinks_GH100: Getting peer0's postRxDetLinkMask failed!",
        ],
        ("NVLink discovery failed", "critical", "driver", []),
    ),
    "upgrade": (mismatch("580.95.05", "580.82.07"), ("driver mismatch", "critical", "driver", [])),
    "cut by grep": (mismatch("1.0", "2.0")[:1], ("driver mismatch", "critical", "driver", [])),
    "old container": (mismatch("580.95.05", "580.105.08"), ("old driver library", "warning", "driver", [])),
    "killed": (KILLED, DOWN),
    "no subnet manager": (
        [STARTING, "nvidia-fabricmanager-start.sh[70]: Detected NVL5+ system", NOTHING_TO_DO, *NOT_STARTED],
        DOWN,
    ),
    "wrong Fabric Manager": (
        [
            "nv-fabricmanager[77]: fabric manager NVIDIA GPU driver interface version 570.86.15 don't match "
            "with driver version 570.124.06. Please update",
            *NOT_STARTED,
        ],
        ("Fabric Manager mismatch", "critical", "driver", []),
    ),
    "links don't train": (
        [
            f"nv-fabricmanager[77]: NVLink initialization failed for NodeId:0 GPU PCI bus id:0000{GPU}.0",
            "nv-fabricmanager[77]: NVSwitch failure detected and degraded mode configuration set to abort",
            *NOT_STARTED,
        ],
        ("NVLink failed to train", "critical", "hardware", [GPU]),
    ),
    "multicast": (
        ["nv-fabricmanager[77]: failed to find the GPU handle 541 in the multicast team request setup 613."],
        ("NVLink multicast failed", "critical", "driver", []),
    ),
    "SXid": (
        [f"nv-fabricmanager[77]: {SXID.format('fatal', 20034)}", *KILLED],
        ("SXid 20034", "critical", "hardware", []),
    ),
    "AER, then the GPU is lost": (
        [f"{PORT}: {FATAL}", NO_RECOVERY, f"NVRM: Xid (PCI:{GPU}): 79, GPU has fallen off the bus."],
        ("Xid 79", "critical", "hardware", [GPU]),
    ),
    "AER, then a program's fault": (
        [f"nvidia {GPU}.0: {FATAL}", f"NVRM: Xid (PCI:{GPU}): 31, MMU Fault"],
        PCIE,
    ),
    "firmware time-out, then no start": (
        [f"NVRM: Xid (PCI:{GPU}): 119, Timeout", INIT_FAILED],
        ("Xid 119", "critical", "driver", [GPU]),
    ),
}


@pytest.mark.parametrize(("lines", "expected"), FAULTS.values(), ids=FAULTS)
def test_each_fault_is_one_alert_that_stays_open(alerts, lines, expected):
    (alert,) = alerts(journal(*lines))
    assert (
        alert["cause"],
        alert["severity"],
        alert["blame"],
        [gpu["pci"] for gpu in alert["gpus"]],
    ) == expected
    assert (alert["nodes"], alert["resolved_at"]) == (["n1"], None)


LOOK_ALIKES = {
    "passed to a virtual machine": [f"NVRM: GPU {GPU}.0 is already bound to vfio-pci.", NOT_PROBED],
    "a node with no GPUs": ["NVRM: No NVIDIA GPU found."],
    "an old display card beside the GPUs": [LEGACY, "NVRM: loading NVIDIA UNIX x86_64 Kernel Module"],
    "the card's USB controller": [f"nvidia-gpu: probe of {GPU}.3 failed with error -110"],
    "corrected": [f"nvidia {GPU}.0: PCIe Bus Error: severity=Corrected, type=Physical Layer"],
    "correctable": [*AT_BOOT, f"{PORT}: AER: Correctable error message received from {GPU}.0"],
    "corrected by firmware": [
        *firmware("corrected", 0, f"{GPU}.0", "0x10de"),
        aer_status(f"nvidia {GPU}.0", "0x00000001")[0],
    ],
    "a NIC under the GPU's root port": [
        *AT_BOOT,
        f"{PORT}: AER: Uncorrected (Fatal) error received: 0000:3c:00.0",
        f"mlx5_core 0000:3c:00.0: {FATAL}",
        "mlx5_core 0000:3c:00.0:   device [15b3:1021] error status/mask=0/0",
    ],
    "a disk": [
        *AT_BOOT,
        *firmware("fatal", 0, f"{OTHER}.0", "0x144d"),
        *aer_status(f"nvme {OTHER}.0", "0x00000020"),
    ],
    "another bridge": [*AT_BOOT, f"pcieport 0000:00:1c.0: {FATAL}"],
    "Grace's own root port": [f"{PORT}: {FATAL}", f"{PORT}:   device [10de:22b2] error status/mask=0/0"],
    "no switch": [STARTING, NOTHING_TO_DO, *NOT_STARTED] * 2,
    "stopped on purpose": ["systemd[1]: Stopping NVIDIA fabric manager service...", *KILLED],
    "a clean exit": [STARTED, f"{UNIT}: Main process exited, code=exited, status=0/SUCCESS"],
    "another unit": [STARTED, "systemd[1]: nginx.service: Failed with result 'exit-code'.", KILLED[0][:45]],
    "a harmless SXid": [f"nv-fabricmanager[77]: {SXID.format('non-fatal', 22013)}"],
}


@pytest.mark.parametrize("lines", LOOK_ALIKES.values(), ids=LOOK_ALIKES)
def test_look_alikes_page_nobody(alerts, lines):
    assert alerts(journal(*lines)) == []


DBE, OTHER_FAILED = f"NVRM: Xid (PCI:{GPU}): 48, DBE", INIT_FAILED.replace(GPU, OTHER)
TWO_GPUS = {
    "an Xid first": [DBE, OTHER_FAILED],
    "an Xid second": [OTHER_FAILED, DBE],
    "PCIe": [DBE, f"nvidia {OTHER}.0: {FATAL}"],
    "after the Xid's own GPU has failed to start": [DBE, INIT_FAILED, OTHER_FAILED],
    "two reasons not to start": [INIT_FAILED, f"NVRM: BAR1 is 0M @ 0x0 (PCI:{OTHER}.0)"],
}


@pytest.mark.parametrize("lines", TWO_GPUS.values(), ids=TWO_GPUS)
def test_faults_of_two_gpus_are_each_reported_with_a_remedy(write, lines):
    printed = run("analyze", write(journal(*lines, step_s=120))).stdout
    reported = "".join(line for line in printed.splitlines() if not line.startswith("  Explains"))
    assert (
        GPU in reported,
        OTHER in reported,
        reported.count("  Do  ") + reported.count("  Fault  ") > 1,
    ) == (True,) * 3


def test_a_peers_nvlink_error_shares_the_failed_gpus_alert(alerts):
    lines = f"nvidia {GPU}.0: {FATAL}", f"NVRM: Xid (PCI:{OTHER}): 74, NVLink: fatal error detected on link 2"
    assert [each["cause"] for each in alerts(journal(*lines, step_s=120))] == ["fatal PCIe error"]


def test_a_fabric_manager_that_is_back_is_not_said_to_be_down(write):
    result = analyze(write(journal(*KILLED, STARTING, STARTED)))
    (alert,) = result["incidents"]
    assert alert["summary"].startswith("Fabric Manager went down on n1")
    assert "If it is still down, restart" in alert["action"]
    assert "journalctl -k" in result["not_checked"]["xid"]


def test_an_unrelated_xid_and_a_mismatch_are_two_alerts(alerts):
    lines = [f"NVRM: Xid (PCI:{GPU}): 48, DBE", *mismatch("580.95.05", "580.82.07")]
    assert [each["cause"] for each in alerts(journal(*lines))] == ["Xid 48", "driver mismatch"]


@pytest.mark.parametrize(
    ("lines", "resolution"),
    [
        ([*KILLED, STARTING, STARTED], "recovered"),
        ([*KILLED, STARTING, STARTED, *KILLED], None),
        ([*mismatch("2.0", "1.0"), "NVRM: loading NVIDIA UNIX x86_64 Kernel Module  2.0"], "recovered"),
        ([INIT_FAILED, "Linux version 6.8.0"], "rebooted"),
    ],
)
def test_what_a_log_shows_of_a_repair(alerts, lines, resolution):
    (alert,) = alerts(journal(*lines, step_s=5))
    assert alert["resolution"] == resolution


def test_a_probe_that_fails_again_after_a_reboot_is_reported_again(alerts):
    found = alerts(journal(PROBE_FAILED[1], "Linux version 6.8.0", PROBE_FAILED[1], step_s=5))
    assert [each["resolution"] for each in found] == ["rebooted", None]


def test_fabric_managers_own_file(write):
    info = "[Sep 07 2026 07:10:02] [INFO] [tid 841] Logging level = 4, append = 1\n" * 30
    quiet = analyze(write(info, "quiet.log"))
    assert (quiet["incidents"], quiet["not_checked"]["xid"]) == (
        [],
        "the kernel's own lines (`journalctl -k`)",
    )
    error = f"[Sep 07 2026 07:53:55] [ERROR] [tid 841] {SXID.format('fatal', 19999)}\n"
    (alert,) = analyze(write(info + error, "fabricmanager.log"))["incidents"]
    assert (alert["cause"], alert["severity"]) == ("SXid 19999", "critical")
    assert alert["started_at"].startswith("2026-09-07T07:53:55")


def test_dmesg_and_fabric_managers_file_report_on_one_node(write):
    dmesg = "[Mon Sep  7 07:53:55 2026] nvidia-nvswitch3: SXid (PCI:0000:87:00.0): 20034, Fatal, Link 33\n"
    own = f"[Sep 07 2026 07:53:55] [ERROR] [tid 841] {SXID.format('fatal', 20034)}\n"
    (alert,) = analyze(write(dmesg, "dmesg.txt"), write(own, "fabricmanager.log"))["incidents"]
    assert [line["count"] for line in alert["xids"]] == [2]


def test_the_journals_json(alerts):
    entry = {"__REALTIME_TIMESTAMP": "1788771600000000", "_HOSTNAME": "n1", "MESSAGE": KILLED[1][12:]}
    (alert,) = alerts(json.dumps(entry) + "\n")
    assert (alert["cause"], alert["nodes"]) == ("Fabric Manager down", ["n1"])


def test_nvidia_smis_error_alone(alerts):
    (alert,) = alerts(SMI_ERROR)
    assert (alert["cause"], alert["blame"]) == ("driver mismatch", "driver")


@pytest.mark.parametrize(("errors", "comes_back"), [(1, False), (60, False), (60, True)])
def test_nvidia_smis_error_in_a_logged_loop(write, errors, comes_back):
    rows = Scenario(30, 2).csv().splitlines(keepends=True)
    text = "".join([*rows[:121], SMI_ERROR * errors, *(rows[241:] if comes_back else [])])
    result = analyze(write(text, "loop.csv"))
    (alert,) = [each for each in result["incidents"] if each["alerted_at"]]
    assert (alert["cause"], alert["blame"], result["skipped_lines"]) == ("driver mismatch", "driver", 0)
    assert alert["resolution"] == ("recovered" if comes_back else None)


@pytest.mark.parametrize("comes_back", [False, True])
@pytest.mark.parametrize("error", ["NVIDIA-SMI has failed because it couldn't\n", "No devices were found\n"])
def test_a_dead_driver_in_a_logged_loop(write, error, comes_back):
    rows = Scenario(30, 2).csv().splitlines(keepends=True)
    result = analyze(write("".join([*rows[:121], error * 60, *(rows[241:] if comes_back else [])])))
    (alert,) = [each for each in result["incidents"] if each["alerted_at"]]
    assert (alert["kind"], alert["blame"], result["skipped_lines"]) == ("gpu_lost", "driver", 0)
    assert alert["resolution"] == ("recovered" if comes_back else None)


def test_nvidia_smis_error_under_a_header_that_a_script_wrote(alerts):
    (alert,) = alerts("timestamp, index, utilization.gpu [%]\n" + 3 * SMI_ERROR)
    assert alert["cause"] == "driver mismatch"


LINK_FAILED = "NVLink initialization failed for x"
QUOTED = [
    LINK_FAILED,
    f"[ERROR] [tid 8] {LINK_FAILED}",
    SXID.format("fatal", 20034),
    KILLED[1],
    INIT_FAILED,
    f"nvidia {GPU}.0: {FATAL}",
    "Driver/library version mismatch",
]


@pytest.mark.parametrize("words", QUOTED)
@pytest.mark.parametrize(
    "tag", ["sshd[1234]: Invalid user", "sudo: ann : COMMAND=/bin/grep", "sshd 12 - - for"]
)
def test_a_program_that_quotes_a_fault_pages_nobody(alerts, tag, words):
    assert alerts(journal(AT_BOOT[0]) + f"2026-09-07T09:10:00+0000 n1 {tag} {words}\n") == []


@pytest.mark.parametrize(("program", "count"), [("sshd", 0), ("nv-fabricmanager", 1)])
def test_the_journals_json_says_whose_line_it_is(alerts, program, count):
    entry = {"__REALTIME_TIMESTAMP": "1788771600000000", "SYSLOG_IDENTIFIER": program, "MESSAGE": LINK_FAILED}
    assert len(alerts(json.dumps(entry) + "\n")) == count


def test_a_script_may_pass_on_nvidia_smis_error(alerts):
    (alert,) = alerts(journal(AT_BOOT[0], f"prolog[9]: {SMI_ERROR.splitlines()[0]}"))
    assert alert["cause"] == "driver mismatch"


@pytest.mark.parametrize(("step_s", "is_named"), [(1, True), (3000, False)])
def test_only_a_recent_error_is_the_source_of_a_failed_recovery(alerts, step_s, is_named):
    (alert,) = alerts(journal(f"mlx5_core {OTHER}.0: {FATAL}", NO_RECOVERY, step_s=step_s))
    assert (OTHER in alert["summary"]) == is_named
