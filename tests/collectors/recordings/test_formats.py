"""One recording gives one result, as XML, as dcgm-exporter's series, in a folder or through a pipe."""

import gzip
import io
import os
import re
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from collectors.recordings import formats, inputs
from collectors.recordings.exporter import saved_series
from collectors.recordings.options import ReadOptions
from collectors.recordings.text_file import TextFile
from schemas.clock import HOUR_MS, to_datetime
from tests.support import exporter_series
from tests.support.commands import COMMAND, alerts, analyze, refusal, run
from tests.support.exporter_series import scraped, served
from tests.support.scenarios import START_MS, Scenario
from tests.support.smi_text import screens
from tests.support.smi_xml import reports

SLOW = Scenario(16, every_s=30).set(5, gpus=[2], sm_clock_mhz=1500, power_w=540)
SERIES, PAGES, REPORTS = served(SLOW), exporter_series.pages(served(SLOW)), reports(SLOW)
XID = "[Mon Mar  2 09:03:00 2026] NVRM: Xid (PCI:0000:11:00): 31, pid=7, name=python, MMU Fault\n"


def gist(result):
    readings = [{name: gpu["last"][name] for name in ("power_w", "sm_clock_mhz")} for gpu in result["gpus"]]
    opened = [each["opened_at"][:19] for each in result["incidents"]]
    return result["samples"], result["skipped_lines"], readings, alerts(result), opened


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    (table := tmp_path_factory.mktemp("plain") / "gpus.csv").write_text(SLOW.csv())
    result = analyze(table)
    assert alerts(result) == [("throttling", [2])]
    return gist(result)


def in_folder(files):
    for name, content in files.items():
        (path := Path("saved", name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return "saved"


def dated(form):
    return "".join(f"{form.format(to_datetime(time_ms))}\n{page}" for time_ms, page in PAGES.items())


def dcgmi(prefix):
    """`prefix` is a form for the time."""
    lines = []
    for tick, time_ms in enumerate(PAGES):
        names = "utilization_pct", "memory_used_mib", "power_w", "sm_clock_mhz"
        rows = [
            f"GPU {gpu}  " + "  ".join(str(SLOW.values[name][tick, gpu]) for name in names)
            for gpu in range(4)
        ]
        titles = ["#Entity  GPUTL  FBUSD  POWER  SMCLK", "ID  W  MHZ"] * (tick % 10 == 0)
        lines += [f"{prefix.format(to_datetime(time_ms))} {line}\n" for line in titles + rows]
    return "".join(lines)


def of_metric(name):
    return [
        each._replace(labels=exporter_series.gpu_labels("n1", int(each.labels["gpu"])))
        for each in SERIES
        if each.name == name
    ]


def columns(*places):
    return "".join(
        ", ".join(line.split(", ")[at] for at in places) + "\n" for line in SLOW.csv().splitlines()
    )


ONE_FILE = {
    "dcgmi dmon through ts": lambda: dcgmi("{:%Y-%m-%d %H:%M:%S}"),
    "dcgmi dmon through pdsh too": lambda: dcgmi("n1: {:%Y-%m-%dT%H:%M:%SZ}"),
    "a pod, and nvidia-smi's name for a metric": lambda: exporter_series.one_metric_a_row(SERIES).replace(
        "DCGM_FI_DEV_SM_CLOCK", "clocks.sm"
    ),
    "French, in a Windows code page": lambda: re.sub(
        r" (\d)(\d{3} MHz)", " \\1\xa0\\2", SLOW.csv().replace(",", ";")
    ).encode("cp1252"),
    "Finnish times": lambda: re.sub(r"2026/03/02 (..):(..):(..)\....", r"2.3.2026 \1.\2.\3", SLOW.csv()),
    "XML reports in a row": lambda: "".join(REPORTS),
    "XML in UTF-16": lambda: "".join(REPORTS).replace("\n", "\r\n").encode("utf-16"),
    "XML, a report a line": lambda: "\n".join(each.replace("\n", "") for each in REPORTS),
    "pages after `date`": lambda: dated("{:%a %b %e %H:%M:%S UTC %Y}"),
    "pages after a comment with the time": lambda: dated("# {:%Y-%m-%dT%H:%M:%SZ}"),
    "lines with times, as federated": lambda: exporter_series.stamped_lines(scraped(SERIES)),
    "OpenMetrics, gzipped": lambda: gzip.compress(
        exporter_series.stamped_lines(SERIES, 1000).encode() + b"# EOF\n"
    ),
    "one metric a row, with pods": lambda: exporter_series.one_metric_a_row(scraped(SERIES)),
    "one series a column": lambda: exporter_series.one_series_a_column(SERIES),
    "the same in capitals and a fence": lambda: (
        f"```\n{exporter_series.one_series_a_column(SERIES).upper()}```\n"
    ),
}
FOLDERS = {
    "a page a file, with its time in the name": lambda: {
        f"n1-{to_datetime(time_ms):%Y%m%d-%H%M%S}.prom": page for time_ms, page in PAGES.items()
    },
    "the same, west of Greenwich": lambda: {
        f"{to_datetime(time_ms - 5 * HOUR_MS):%Y-%m-%dT%H:%M:%S}-05:00.prom": page
        for time_ms, page in PAGES.items()
    },
    "a report a file": lambda: {f"{number}.xml": each for number, each in enumerate(REPORTS)},
    "a metric a file": lambda: {
        f"{name}.csv": exporter_series.one_series_a_column([each for each in SERIES if each.name == name])
        for name in exporter_series.DCGM_NAMES.values()
    },
}


@pytest.mark.parametrize("form", ONE_FILE)
def test_each_form_of_file_gives_the_plain_tables_result(write, expected, form):
    assert gist(analyze(write(ONE_FILE[form](), "recording"))) == expected


@pytest.mark.parametrize("form", FOLDERS)
def test_each_form_of_folder_gives_the_plain_tables_result(expected, form, monkeypatch):
    monkeypatch.setattr(inputs, "_OPEN_FILES", 2)
    assert gist(analyze(in_folder(FOLDERS[form]()))) == expected


def test_files_that_each_have_some_metrics_are_joined(write, expected):
    files = {
        f"{name}.csv": exporter_series.one_metric_a_row(of_metric(name))
        for name in exporter_series.DCGM_NAMES.values()
    }
    files["encoder.csv"] = files["DCGM_FI_DEV_GPU_UTIL.csv"].replace("GPU_UTIL", "ENC_UTIL")
    assert gist(analyze(in_folder(files)))[1:] == expected[1:]
    clocks = re.sub(r":([03])0\.", r":\g<1>7.", columns(0, 1, 6, 7, 8))
    two_loggers = write(clocks, "clocks.csv"), write(columns(0, 1, 2, 3, 4), "load.csv")
    assert gist(analyze(*two_loggers, "--node", "n1"))[1:] == expected[1:]


def test_the_models_flag_prices_series_that_name_none(write):
    path = write(re.sub('modelName="[^"]*",', "", exporter_series.stamped_lines(SERIES)))
    assert (
        analyze(path, "--gpu-model", "H100")["cost"]["unpriced_gpu_hours"]
        == 0
        < analyze(path)["cost"]["unpriced_gpu_hours"]
    )


def test_pages_with_no_times_need_an_interval(write, expected):
    path = write("".join(PAGES.values()))
    assert "pass --interval SECONDS" in refusal("analyze", path)
    assert gist(analyze(path, "--interval", 30))[:4] == expected[:4]


def test_pages_are_timed_by_their_files_unless_copying_has_lost_that(expected):
    folder = in_folder({f"page-{number}": page for number, page in enumerate(PAGES.values())})
    for number, time_ms in enumerate(PAGES):
        os.utime(f"saved/page-{number}", (0, time_ms / 1000))
    assert gist(analyze(folder)) == expected
    os.utime("saved/page-1", (0, START_MS / 1000))
    assert "saved in the same second" in refusal("analyze", folder)
    assert gist(analyze(folder, "--interval", 30))[:4] == expected[:4]


def test_the_allocation_is_the_exported_pod_and_the_user_is_shown_how_columns_were_read(write):
    path = write(exporter_series.one_metric_a_row(scraped(SERIES)))
    assert analyze(path)["incidents"][0]["run"] == "ml/train-1"
    assert (
        "timestamp as the time; __name__ as a DCGM metric; value as its value" in run("analyze", path).stderr
    )


def test_a_pipe_is_read_with_or_without_a_dash(expected, monkeypatch):
    piped = subprocess.run(
        [*COMMAND, "analyze"], input=gzip.compress(SLOW.csv().encode()), capture_output=True
    )
    assert b"GPU 2 on local" in piped.stdout
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("".join(REPORTS).encode())))
    assert gist(analyze("-")) == expected
    assert "name files or folders" in refusal("analyze")


def test_a_folder_for_each_node_ties_its_log_to_its_table_and_clutter_is_passed_over():
    healthy = Scenario(16, every_s=30).csv()
    folder = in_folder(
        {
            "gpu-1/smi.csv": SLOW.csv(),
            "gpu-2/smi.csv.gz": gzip.compress(healthy.encode()),
            "gpu-2/dmesg.txt": XID,
            "gpu-2/aborted.csv": healthy.partition("\n")[0],
            "gpu-2/.smi.csv.swp": healthy,
            "plot.png": bytes(range(256)),
            "notes.md": "The job seemed slow.\n",
            "report.html": XID,
        }
    )
    result, said = analyze(folder), run("analyze", folder).stderr
    assert [(each["kind"], each["nodes"]) for each in result["incidents"]] == [
        ("xid", ["gpu-2"]),
        ("throttling", ["gpu-1"]),
    ]
    assert (len(result["gpus"]), len(result["xids"])) == (8, 1)
    passed = re.findall(r"passed over saved/(\S+):", said)
    assert sorted(passed) == ["gpu-2/aborted.csv", "notes.md", "plot.png"]


def test_a_torn_xml_report_is_counted_and_the_rest_are_read(write):
    torn = [*REPORTS[:3], REPORTS[3][:200] + "\n", *REPORTS[4:-1], REPORTS[-1][:200]]
    result = analyze(write("".join(torn)))
    assert (result["samples"], result["skipped_lines"]) == (4 * (len(REPORTS) - 2), 2)
    assert alerts(result) == [("throttling", [2])]


def test_masked_uuids_merge_neither_gpus_nor_nodes():
    masked = re.sub("GPU-[-0-9a-f]+", "GPU-00000000-0000-0000-0000-000000000000", REPORTS[0])
    result = analyze(in_folder({"a.xml": masked, "b.xml": masked}))
    assert [(gpu["node"], gpu["index"]) for gpu in result["gpus"]] == [(n, i) for n in "ab" for i in range(4)]


def test_a_gpu_that_leaves_the_xml_does_not_renumber_the_others(write):
    scenario = Scenario(20, every_s=30).without_row(5, 99, [1])
    ((_, blamed),) = alerts(analyze(write("".join(reports(scenario)))))
    assert blamed == [1]


def tar():
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("gpus.csv"))
    return packed.getvalue()


def in_report(text):
    return f"<nvidia_smi_log>\n{text}\n</nvidia_smi_log>\n"


REFUSED = {
    "nested deeper than the limit of 32": lambda: in_report("<a>" * 100_000),
    "limit of 50,000 XML elements": lambda: in_report("<gpu>" + "<a/>\n" * 60_000),
    "XML element is over the limit": lambda: in_report("<gpu>" + ("a" * 100_000 + "\n") * 60),
    "declares an XML entity": lambda: '<!DOCTYPE x [\n<!ENTITY a "b">]>\n' + REPORTS[0],
    "limit of 128": lambda: reports(Scenario(0, 129))[0],
    "no GPU can be read": lambda: in_report(""),
    "limit of 400 times its size": lambda: gzip.compress(SLOW.csv().encode() + (b" " * 999 + b"\n") * 20_000),
    "tar archive": tar,
    "clear the legend's format": lambda: "Time,GPU 0,GPU 1\n2026-03-02 09:00:00,99,98\n",
    "XML, but not from": lambda: '<?xml version="1.0"?>\n<svg/>\n',
    "none of the readings": lambda: "==============NVSMI LOG==============\nGPU 00000000:10:00.0\n",
    "pass --prometheus URL": lambda: '{"status":"success","data":{"resultType":"matrix","result":[]}}',
    "none of its series is a GPU metric": lambda: 'DCGM_FI_DEV_FAN_SPEED{gpu="0"} 30\n',
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_file_that_cant_be_used_is_refused_with_its_cause(write, cause):
    assert cause in refusal("analyze", write(REFUSED[cause]()))


def test_folders_and_series_have_limits(write, monkeypatch):
    assert "nested deeper than the limit of 8" in refusal("analyze", in_folder({"a/" * 9 + "x.csv": "x"}))
    monkeypatch.setattr(saved_series, "MAX_SERIES", 5)
    assert "limit of 5 series" in refusal("analyze", write(PAGES[START_MS]))


def test_a_page_never_overwrites_a_recording(write):
    table = write(SLOW.csv())
    assert "would overwrite" in refusal("analyze", table, "--html", table)
    assert table.read_text() == SLOW.csv()


SAMPLES = {
    "collector output": lambda: '{"time_ms": 0, "message": {"collector_run": "a"}}\n',
    "nvidia-smi XML": ONE_FILE["XML reports in a row"],
    "exporter page": ONE_FILE["pages after `date`"],
    "series table": ONE_FILE["one series a column"],
    "nvidia-smi text": lambda: "".join(screens(SLOW)),
    "table": SLOW.csv,
    "kernel log": lambda: XID,
}


@pytest.mark.parametrize("file_format", formats.FORMATS, ids=lambda each: each.name)
def test_no_format_is_taken_for_an_earlier_row_of_the_table(file_format, tmp_path):
    (path := tmp_path / "sample").write_text(SAMPLES[file_format.name]())
    assert formats.recognise(TextFile(path, lambda size: None), ReadOptions())[0] is file_format
