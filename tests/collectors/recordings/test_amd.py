"""One AMD node's slow GPU is found alike in every form in which people save it."""

import re

import pytest

from collectors.recordings.tables.columns import name_columns
from tests.support import amd, exporter_series
from tests.support.commands import alerts, analyze, run

SLOW = amd.slowed()
MODEL = ("--gpu-model", "MI300X")


def pages(*options):
    shown = exporter_series.pages(amd.served(SLOW, *options))
    return "".join(f"{time_ms // 1000}\n{page}" for time_ms, page in shown.items())


FORMS = {
    "pages": (pages, ()),
    "pages with the prefix": (lambda: pages("spx", "amd_"), ()),
    "pages of partitions": (lambda: pages("cpx"), ()),
    "stamped lines": (lambda: exporter_series.stamped_lines(amd.served(SLOW)), ()),
    "one metric a row": (lambda: exporter_series.one_metric_a_row(amd.served(SLOW)), ()),
    "one series a column": (lambda: exporter_series.one_series_a_column(amd.served(SLOW, "spx", "amd_")), ()),
    "amd-smi monitor": (lambda: amd.monitor_screen(SLOW), MODEL),
    "amd-smi monitor --csv": (lambda: amd.monitor_csv(SLOW), MODEL),
    "amd-smi metric --csv": (lambda: amd.metric_csv(SLOW), MODEL),
    "rocm-smi --csv": (lambda: amd.rocm_smi_csv(SLOW), ("--interval", 30)),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_alert_readings_and_price(form, tmp_path):
    make, flags = FORMS[form]
    (path := tmp_path / "saved").write_text(make())
    result = analyze(path, *flags)
    assert [gpus for _, gpus in alerts(result)] == [[8 * 2 if "partitions" in form else 2]]
    (slow,) = [
        each for each in result["incidents"] if each["kind"] == "throttling" and each["cause"] == "thermal"
    ]
    assert "`amd-smi metric -g " in slow["action"]
    assert result["skipped_lines"] == 0
    assert len(result["gpus"]) == 4
    last = {name: values[-1, 2] for name, values in SLOW.values.items() if name != "memory_total_mib"}
    assert result["gpus"][2]["last"] == pytest.approx(last, rel=0.003)
    assert [float(each["usd_per_hour"]) for each in result["prices"]] == [6]


def test_the_report_names_nothing_of_nvidias_and_asks_for_a_missing_model(tmp_path):
    (path := tmp_path / "saved").write_text(amd.monitor_screen(SLOW))
    shown = run("analyze", path).stdout
    assert "--gpu-model MI300X" in shown
    assert not re.search(amd.NVIDIA_WORDS, re.sub(r"file:\S+", "", shown))


def test_slurms_labels_name_the_job(tmp_path):
    series = amd.served(SLOW, holder={"job_id": "4711", "job_user": "ada"})
    (path := tmp_path / "saved").write_text(exporter_series.stamped_lines(series))
    assert {each["workload"] for each in analyze(path)["incidents"]} == {"ada/job 4711"}


def test_a_partitions_row_is_no_gpu_of_its_own(tmp_path):
    rows = "  0    0  400 W   60 °C  90 %   2.0/ 24.0 GB\n  0    1    N/A     N/A   N/A   0.0/ 24.0 GB\n"
    (path := tmp_path / "saved").write_text("GPU  XCP  POWER   GPU_T  GFX%     VRAM_USAGE\n" + rows)
    (gpu,) = analyze(path, "--interval", 10)["gpus"]
    assert (gpu["last"]["power_w"], gpu["last"]["memory_used_mib"]) == (400, 2048)


def test_an_older_monitor_is_known_without_its_activity_columns(tmp_path):
    (path := tmp_path / "saved").write_text(
        "GPU  POWER  GPU_TEMP  MEM_TEMP\n  0  248 W     55 °C     48 °C\n"
    )
    (gpu,) = analyze(path, "--interval", 10)["gpus"]
    assert (gpu["model"], gpu["last"]["power_w"], gpu["last"]["temperature_c"]) == ("AMD GPU", 248, 55)


@pytest.mark.parametrize(
    ("before", "metric"), [("gfx", "memory_activity_pct"), ("hotspot", "memory_temperature_c")]
)
def test_mem_means_what_it_does_in_that_command(before, metric):
    assert name_columns(["gpu", "gfx_voltage", before, "mem"])[metric].title == "mem"


def test_rocm_smis_screen_is_refused_with_amds_own_commands(tmp_path):
    (path := tmp_path / "saved").write_text(
        "===== ROCm System Management Interface =====\nDevice  Node  IDs\n"
    )
    said = run("analyze", path).stderr
    assert "amd-smi monitor" in said
    assert "nvidia" not in said


def test_a_title_may_have_full_width_brackets():
    assert "model" in name_columns(["device", "GPU use \uff08%\uff09", "Card Series"])
