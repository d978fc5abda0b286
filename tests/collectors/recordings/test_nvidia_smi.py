"""nvidia-smi's screen and the text of `-q`, as people save them."""

import gzip
import re
import subprocess
from decimal import Decimal

import pytest

from collectors.recordings.nvidia_smi import reader
from collectors.recordings.options import ReadOptions
from collectors.recordings.recording import Recording
from schemas.clock import to_datetime
from tests.support.commands import COMMAND, alerts, analyze, refusal, run
from tests.support.requirements import public_data
from tests.support.scenarios import IDLE, START_MS, Scenario
from tests.support.smi_text import QUERY_TOP, TOP, queries, screens

STALLED = Scenario(50, every_s=30).set(10, **IDLE)
SCREENS, QUERIES = screens(STALLED), queries(STALLED)
ABOVE, QUERY_ABOVE = (top.format(time=to_datetime(START_MS)) for top in (TOP, QUERY_TOP))
LOST = "Unable to determine the device handle for GPU1: 0000:11:00.0: Unknown Error\n"
XID = "Mar  2 08:59:00 gpu-7 kernel: NVRM: Xid (PCI:0000:11:00): 79, GPU has fallen off the bus.\n"
DATE = re.compile(r"(?m)^(?:Timestamp +: )?Mon Mar  2 (\S+) 2026 *\n")


def gist(result):
    last = [(gpu["index"], gpu["last"]["power_w"], gpu["last"]["memory_used_mib"]) for gpu in result["gpus"]]
    opened = [each["opened_at"] for each in result["incidents"]]
    return (
        result["samples"],
        result["skipped_lines"],
        last,
        alerts(result),
        opened,
        result["cost"]["total_usd"],
    )


def prefixed(prefix, text):
    return "".join(prefix + line for line in text.splitlines(keepends=True))


def last_readings(path):
    return [{name: value for name, value in gpu.last.items() if value is not None} for gpu in gpus(path)]


def gpus(path):
    return Recording([path], ReadOptions()).gpus


SAVED = {
    "in a loop": "".join,
    "under a prompt, in a fence": lambda each: f"It is slow.\n```\nme@n1:~$ nvidia-smi\n{''.join(each)}```",
    "indented": lambda each: prefixed("    ", "".join(each)),
    "quoted": lambda each: prefixed("> ", "".join(each)),
    "after `date`, in another zone": lambda each: "Mon Mar  2 10:00:00 CET 2026\n".join(["", *each]),
    "with only the time of `date`": lambda each: DATE.sub(r"=== 2026-03-02T\1Z ===\n", "".join(each)),
    "under watch's title": lambda each: "Every 30.0s: nvidia-smi    n1: Mon Mar  2 08:00:00 2026\n".join(
        ["", *each]
    ),
    "deep in a job's log": lambda each: (
        "gpu_mem, gpu_util\n"
        + "step one, loss is high\n" * 500
        + "INFO: 50%|#####     | 5/10 [00:01<00:01]\n".join(each)
    ),
    "behind a logger's prefix": lambda each: prefixed("2026-03-02 17:00:00 | INFO | ", "".join(each)),
    "from PowerShell": lambda each: "".join(each).replace("\n", "\r\n").encode("utf-16"),
    "gzipped": lambda each: gzip.compress("".join(each).encode()),
    "with no banners": lambda each: re.sub(r".*(NVIDIA-SMI|NVSMI).*\n", "", "".join(each)),
}


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    (table := tmp_path_factory.mktemp("plain") / "gpus.csv").write_text(STALLED.csv())
    result = analyze(table)
    assert alerts(result) == [("idle_holding", [0, 1, 2, 3])]
    return gist(result)


@pytest.mark.parametrize("form", SAVED)
@pytest.mark.parametrize("printed", [SCREENS, QUERIES], ids=["screen", "query"])
def test_each_way_of_saving_gives_the_plain_tables_result(write, expected, printed, form):
    assert gist(analyze(write(SAVED[form](printed)))) == expected


ROWS = {
    "two lines, before driver 450": (
        "|   0  Tesla K80           Off  | 00000000:00:04.0 Off |                    0 |\n"
        "| N/A   73C    P0   140W / 149W |  10941MiB / 11441MiB |    100%      Default |\n",
        "Tesla K80",
        (73, 140, 149, 10941, 11441, 100, 0),
    ),
    "Windows": (
        "|   0  GeForce GTX 106... WDDM  | 00000000:01:00.0  On |                  N/A |\n"
        "|100%   49C    P8    N/A /  N/A |    652MiB /  6144MiB |      5%      Default |\n",
        "GeForce GTX 106...",
        (49, None, None, 652, 6144, 5, None),
    ),
    "errors counted": (
        "|   0  NVIDIA H100 80GB HBM3          On  | 00000000:1A:00.0 Off |                    2 |\n"
        "| N/A   33C    P0              71W / 700W |      4MiB / 81559MiB |      0%      Default |\n",
        "NVIDIA H100 80GB HBM3",
        (33, 71, 700, 4, 81559, 0, 2),
    ),
    "MIG, in a container": (
        "|   0  NVIDIA A100-SXM4-40GB          On  | 00000000:07:00.0 Off |                   On |\n"
        "| N/A   30C    P0              45W / 400W |                  N/A |     N/A      Default |\n"
        "|                                         |                      |              Enabled |\n",
        "NVIDIA A100-SXM4-40GB",
        (30, 45, 400, None, None, None, None),
    ),
    "memory shared with the host": (
        "|   0  NVIDIA GB10                    On  |   0000000F:01:00.0 Off |                  N/A |\n"
        "| N/A   46C    P8              3W /  N/A  | Not Supported          |      0%      Default |\n",
        "NVIDIA GB10",
        (46, 3, None, None, None, 0, None),
    ),
    "with its spaces collapsed": (
        "| 0 NVIDIA RTX PRO 6000 Blac... On | 00000000:11:00.0 Off | Off |\n"
        "| 30% 32C P8 16W / 300W | 15MiB / 97887MiB | 0% E. Process |\n",
        "NVIDIA RTX PRO 6000 Blac...",
        (32, 16, 300, 15, 97887, 0, None),
    ),
}


@pytest.mark.parametrize("form", ROWS)
def test_each_layout_of_a_row_gives_its_readings(write, form):
    row, model, values = ROWS[form]
    (gpu,) = gpus(write(ABOVE + row))
    names = (
        "temperature_c power_w power_limit_w memory_used_mib memory_total_mib utilization_pct ecc_uncorrected"
    )
    assert (gpu.info.model, gpu.info.driver) == (model, "580.65.06")
    assert tuple(gpu.last.get(name) for name in names.split()) == values


@pytest.mark.parametrize(
    ("name", "total_mib", "flags", "price"),
    [
        ("NVIDIA A100-SXM...", 81251, [], "3.4309"),
        ("NVIDIA A100-SXM...", 40536, [], "2.7447"),
        ("Tesla V100-SXM2...", 32510, [], "3.9015"),
        ("Tesla V100-SXM2...", 16160, [], "3.06"),
        ("NVIDIA H100 80G...", 81559, [], "6.88"),
        ("NVIDIA GeForce ...", 24576, [], "1"),
        ("NVIDIA GeForce ...", 24576, ["--gpu-model", "T4"], "0.526"),
    ],
)
def test_a_name_that_is_cut_off_gets_its_price(write, name, total_mib, flags, price):
    scenario = Scenario(10, 1, every_s=30).set(memory_used_mib=9000, memory_total_mib=total_mib)
    scenario.model = name
    cost = analyze(write("".join(screens(scenario))), *flags)["cost"]
    assert cost["total_usd"] / cost["gpu_hours"] == pytest.approx(float(Decimal(price)), rel=0.002)


def row(name="NVIDIA A40", ecc="0", left="0%  30C  P8  14W / 300W", utilization="0%", mig="N/A"):
    return (
        f"|   1  {name}   On  | 00000000:11:00.0 Off |  {ecc} |\n"
        f"|{left} |  0MiB / 46068MiB |  {utilization}  Default |\n|      |      |  {mig} |\n"
    )


@pytest.mark.parametrize(
    ("text", "titles", "found"),
    [
        (row("ERR!", "ERR!", "ERR!  ERR! ERR!  ERR! / ERR!", "ERR!", "ERR!"), "Name, Fan, Temp", True),
        (row(ecc="N/A", left="ERR!  ERR! ERR!  N/A  /  N/A ", utilization="N/A", mig="ERR!"), "Fan", True),
        (row(left="ERR!  50C  P0  N/A  /  N/A ", utilization="N/A", mig="ERR!"), "Fan and MIG M.", True),
        (row(left="ERR!  50C  P0  ERR! / 250W"), "Fan and Pwr", False),
        (row(left="N/A  50C  P0  ERR! / 250W", utilization="N/A", mig="Enabled"), "Pwr", False),
        (row(mig="ERR!"), "MIG M.", False),
    ],
)
def test_every_err_is_named_and_a_gpu_that_gives_no_readings_is_an_alert(write, text, titles, found):
    path = write(ABOVE + text)
    assert f"ERR! for GPU 1, under {titles}" in run("analyze", path).stderr
    assert alerts(analyze(path)) == [("gpu_lost", [1])] * found


@pytest.mark.parametrize("printed", [screens, queries])
def test_a_lost_gpu_above_one_report_is_an_alert_and_keeps_its_index(write, printed):
    result = analyze(write(LOST + printed(Scenario(0).without_row(0, 1, [1]))[0]))
    assert (sorted(gpu["index"] for gpu in result["gpus"]), alerts(result)) == (
        [0, 1, 2, 3],
        [("gpu_lost", [1])],
    )
    assert "at the end of the recording: nvidia-smi is unable" in result["incidents"][0]["summary"]


@pytest.mark.parametrize("printed", [screens, queries])
def test_a_gpu_that_is_lost_in_a_loop_is_found_when_it_goes(write, printed):
    each = printed(Scenario(20, every_s=30).without_row(10, 99, [1]))
    newer = analyze(write("".join(each[:20]) + LOST.join(["", *each[20:]])))
    older = analyze(write("".join(each[:20]) + LOST.replace("GPU1: ", "GPU ") * 20))
    for result in (newer, older):
        assert alerts(result) == [("gpu_lost", [1])]
        assert "2026-03-02T09:09:00" < result["incidents"][0]["opened_at"] < "2026-03-02T09:12:00"


def test_one_screen_of_errors_between_healthy_ones_is_no_alert(write):
    each = screens(Scenario(10, every_s=10))
    each[30] = re.sub(r"\| N/A .*?700W( \|.*\|) +99%", r"|ERR!  ERR! ERR!  ERR! / ERR!\1  ERR!", each[30])
    path = write("".join(each))
    assert (alerts(analyze(path)), "ERR! for GPU 0" in run("analyze", path).stderr) == ([], True)


def test_the_error_alone_is_an_alert(write):
    (incident,) = analyze(write(f"$ nvidia-smi\n{LOST}No devices were found\n"))["incidents"]
    assert (incident["kind"], incident["gpus"][0]["pci"]) == ("gpu_lost", "0000:11:00")


@pytest.mark.parametrize("error", ["Unknown Error", "GPU requires reset"])
def test_a_report_with_errors_in_place_of_readings_is_an_alert(write, error):
    text = re.sub(r": [\d.]+ [%CW]\n", f": {error}\n", queries(Scenario(0, 1))[0])
    assert alerts(analyze(write(text))) == [("gpu_lost", [0])]


DEAD = "NVIDIA-SMI has failed because it couldn't communicate with the NVIDIA driver.\n"
MISMATCH = "Failed to initialize NVML: Driver/library version mismatch\nNVML library version: 550.90\n"


@pytest.mark.parametrize("printed", [screens, queries])
@pytest.mark.parametrize(("error", "cause"), [(DEAD, "driver missing"), (MISMATCH, "driver mismatch")])
@pytest.mark.parametrize(
    ("first", "stop", "is_dated"),
    [(10, 99, True), (10, 99, False), (10, 30, True), (10, 30, False), (0, 20, True)],
)
def test_a_driver_that_is_down_alerts_until_reports_come_back(
    write, printed, error, cause, first, stop, is_dated
):
    each = printed(Scenario(25, 2, every_s=30))
    for at in range(first, min(stop, len(each))):
        each[at] = f"Mon Mar  2 {DATE.search(each[at])[1]} UTC 2026\n" * is_dated + error
    (alert,) = [each for each in analyze(write("".join(each)))["incidents"] if each["alerted_at"]]
    assert (alert["cause"], alert["resolution"]) == (cause, "recovered" if stop < 99 else None)


def test_one_failed_round_is_no_alert(write):
    each = screens(Scenario(10, every_s=30))
    assert alerts(analyze(write("".join([*each[:9], DEAD, *each[10:]])))) == []


@pytest.mark.parametrize(
    ("process", "is_held"),
    [
        ("N/A  N/A   900    G   /usr/lib/xorg/Xorg   {}MiB", False),
        ("   900    G   /usr/lib/xorg/Xorg   {}MiB", False),
        ("N/A  N/A   900  C+G   blender   {}MiB", True),
        ("N/A  N/A   900    G   /usr/lib/xorg/Xorg   4MiB", True),
        ("N/A  N/A   900    G   /Xwayland   N/A", True),
    ],
)
def test_a_desktops_memory_is_no_job(write, process, is_held):
    text = "".join(screens(Scenario(50, 1, every_s=30).set(**IDLE).set(memory_used_mib=3200)))
    text = re.sub(r"N/A  N/A +4242 .*MiB", process.format(3100), text)
    assert alerts(analyze(write(text))) == [("idle_holding", [0])] * is_held


def test_rounds_in_which_nvidia_smi_failed_are_counted(write):
    failed = "Failed to initialize NVML: Unknown Error\n"
    assert f"failed 3 times: {failed}" in run("analyze", write(SCREENS[0] + failed * 3)).stderr


@pytest.mark.parametrize("printed", [screens, queries])
def test_hosts_whose_lines_are_interleaved_are_told_apart(write, printed):
    one, other = (
        prefixed(f"{node}: ", "".join(printed(Scenario(2, node=node).set(temperature_c=heat))))
        for node, heat in (("n1", 50), ("n2", 60))
    )
    lines = zip(one.splitlines(True), other.splitlines(True), strict=True)
    result = analyze(write("".join(map("".join, lines))))
    heats = [(gpu["node"], gpu["last"]["temperature_c"]) for gpu in result["gpus"]]
    assert (heats, result["skipped_lines"]) == ([("n1", 50)] * 4 + [("n2", 60)] * 4, 0)


def test_hosts_have_a_limit(write, monkeypatch):
    monkeypatch.setattr(reader, "MAX_HOSTS", 2)
    assert "limit of 2 hosts" in refusal(
        "analyze", write("".join(prefixed(f"n{n}: ", SCREENS[0]) for n in range(4)))
    )


def test_reports_with_no_times_need_an_interval(write, expected):
    path = write(DATE.sub("", "".join(SCREENS)))
    assert "pass --interval" in refusal("analyze", path)
    assert gist(analyze(path, "--interval", 30))[:4] == expected[:4]


def test_a_torn_row_is_counted_and_the_rest_are_read(write):
    torn = SCREENS[3][: SCREENS[3].index("W /")] + "\n"
    result = analyze(write("".join([*SCREENS[:3], torn, *SCREENS[4:]])))
    assert (result["samples"], result["skipped_lines"]) == (4 * (len(SCREENS) - 1), 1)


def test_a_row_that_has_lost_its_first_line_is_counted(write):
    result = analyze(write(SCREENS[0].replace("00000000:11:00.0", "<hidden>")))
    assert (result["samples"], result["skipped_lines"]) == (3, 1)


def test_an_error_with_no_date_joins_the_xid_that_was_pasted_below_it(write):
    assert [kind for kind, _ in alerts(analyze(write(LOST + XID)))] == ["xid"]


def test_a_screen_and_a_report_are_of_the_same_gpus(write):
    for text in (SCREENS[0] + QUERIES[1], QUERIES[0] + SCREENS[1]):
        assert [(gpu["index"], bool(gpu["uuid"])) for gpu in analyze(write(text))["gpus"]] == [
            (index, True) for index in range(4)
        ]


def test_a_table_under_one_screen_is_read_as_a_table(write, expected):
    assert gist(analyze(write(SCREENS[0] + STALLED.csv()))) == expected


def bug_report(host="gpu-7"):
    report = queries(Scenario(0, node=host).without_row(0, 1, [1]))[0]
    return (
        "Start of NVIDIA bug report log file.\n"
        + XID.replace("gpu-7", host)
        + "lspci\n" * 300
        + LOST
        + report
    )


def test_a_bug_report_gives_its_xids_and_its_gpus_from_a_pipe_too(write):
    result = analyze(write(bug_report()))
    assert [gpu["node"] for gpu in result["gpus"]] == ["gpu-7"] * 4
    assert [kind for kind, _ in alerts(result)] == ["xid"]
    piped = subprocess.run([*COMMAND, "analyze", "-"], input=bug_report(), capture_output=True, text=True)
    assert "4 GPUs" in piped.stdout
    assert "Xid 79" in piped.stdout


def test_bug_reports_keep_their_hosts_and_leave_their_xids_to_other_readings(write):
    reports = [write(bug_report(host), f"{name}.log") for name, host in (("a", "gpu-7"), ("b", "gpu-8"))]
    assert {gpu["node"] for gpu in analyze(*reports)["gpus"]} == {"gpu-7", "gpu-8"}
    result = analyze(reports[0], write(Scenario(5).csv()))
    assert ([gpu["node"] for gpu in result["gpus"]], len(result["xids"])) == (["gpu-7"] * 4, 1)


def test_in_a_folder_of_tables_a_loop_is_a_node_and_one_screen_is_not(write, tmp_path):
    for name, text in {"a.csv": STALLED.csv(), "b.log": "".join(SCREENS), "job.log": SCREENS[0]}.items():
        write(text, name)
    assert {gpu["node"] for gpu in analyze(tmp_path)["gpus"]} == {"a", "b"}
    assert "job.log: there are fuller recordings" in run("analyze", tmp_path).stderr


def test_sections_that_were_asked_for_in_turn_are_one_sample(write):
    sections = "Utilization\n        Gpu : 99 %", "Temperature\n        GPU Current Temp : 77 C"
    path = write("".join(f"{QUERY_ABOVE}GPU 00000000:10:00.0\n    {each}\n" for each in sections))
    assert last_readings(path) == [{"utilization_pct": 99, "temperature_c": 77}]


def test_a_reading_that_may_not_be_read_leaves_the_others(write):
    (last,) = last_readings(write(re.sub(r"\d+ MiB", "Insufficient Permissions", queries(Scenario(0, 1))[0])))
    assert (last["utilization_pct"], "memory_used_mib" in last) == (99, False)


def test_an_old_drivers_report_gives_its_reasons_errors_and_power(write):
    report = """GPU 00000000:10:00.0
    Clocks Throttle Reasons
        HW Slowdown                 : Active
            HW Thermal Slowdown     : Active
        SW Power Cap                : Not Active
    ECC Errors
        Volatile
            Single Bit
                Device Memory       : 7
                Total               : 7
            Double Bit
                Total               : 1
        Aggregate
            Double Bit
                Total               : 30
    Power Readings
        Power Draw                  : 55.50 W
        Enforced Power Limit        : 250.00 W
"""
    assert last_readings(write(QUERY_ABOVE + report)) == [
        {
            "clock_reasons": 0x48,
            "ecc_corrected": 7,
            "ecc_uncorrected": 1,
            "power_w": 55.5,
            "power_limit_w": 250,
        }
    ]


@pytest.mark.parametrize("name", ["h200", "h100-mig"])
def test_a_real_report_agrees_with_the_table_that_was_taken_beside_it(write, name):
    capture = public_data(f"snapshots/smi-capture-{name}-590.txt").read_text()
    report, table = (
        re.findall(rf"(?s)# \$ nvidia-smi {command}\n#+\n(.*?)\n####", capture)[-1]
        for command in ("-q", r"--query-gpu=\S+ \S+")
    )
    (text,), (queried,) = last_readings(write(report, "q.txt")), last_readings(write(table))
    # Of a report, only the counts since the last reset are read.
    queried = {name: value for name, value in queried.items() if "aggregate" not in name}
    assert len(queried) > 12
    assert {name: text.get(name) for name in queried} == pytest.approx(queried, rel=0.1)
