"""What the readers make of other tools' and people's columns, checked by the events that they give."""

import re
from math import isnan

import pytest

from collectors.gpus.dcgm_page import read_page
from collectors.recordings.options import ReadOptions
from collectors.recordings.recording import Recording
from collectors.recordings.tables import reshaping
from schemas.events import Inventory, Samples, Status
from tests.support.commands import analyze, refusal, run
from tests.support.requirements import public_data

T0_S = 1_772_442_000


class Read:
    def __init__(self, path, **options):
        self.warnings = []
        self.recording = Recording([path], ReadOptions(**options), self.warnings.append)
        self.records = list(self.recording.records())
        self.said = "\n".join(self.warnings)

    def events(self, kind):
        return [
            (time_ms, message.event) for time_ms, message in self.records if isinstance(message.event, kind)
        ]

    def last(self, gpu=0):
        return {name: value for name, value in self.recording.gpus[gpu].last.items() if value is not None}

    def times_s(self):
        return [time_ms / 1000 for time_ms, _ in self.events(Samples)]


@pytest.fixture
def read(write):
    return lambda text, **options: Read(write(text), **options)


@pytest.mark.parametrize(
    ("title", "cell", "metric", "value"),
    [
        ("gpu_util_pct", "87", "utilization_pct", 87),
        ("GPU Utilisation (%)", "87", "utilization_pct", 87),
        ("gpuLoad", "0.87", "utilization_pct", 87),
        ("gpu_usage", "87%", "utilization_pct", 87),
        ("sm%", "87", "utilization_pct", 87),
        ("nvidia_smi_utilization_gpu_ratio", "1", "utilization_pct", 100),
        ("mem_util", "40", "memory_activity_pct", 40),
        ("utilization.memory [%]", "40 %", "memory_activity_pct", 40),
        ("sm_active", "0.5", "sm_activity_pct", 50),
        ("SMACT", "0.500", "sm_activity_pct", 50),
        ("DCGM_FI_PROF_DRAM_ACTIVE", "1", "dram_activity_pct", 100),
        ("DCGM_FI_PROF_PIPE_TENSOR_ACTIVE", "42.5", "tensor_activity_pct", 42.5),
        ("GRACT", "0.9", "utilization_pct", 90),
        ("VRAM used (GB)", "1.500", "memory_used_mib", 1536),
        ("memory_used", "2147483648", "memory_used_mib", 2048),
        ("memory_used", "12.5", "memory_used_mib", 12_800),
        ("memusedmb", "900", "memory_used_mib", 900),
        ("memory", "900 MiB", "memory_used_mib", 900),
        ("gpu_mem_total_bytes", "1073741824", "memory_total_mib", 1024),
        ("temp_c", "61", "temperature_c", 61),
        ("Temperature (°F)", "212", "temperature_c", 100),
        ("hbm_temp", "70", "memory_temperature_c", 70),
        ("temperature.gpu.tlimit", "-3", "temperature_margin_c", -3),
        ("slowdown_temp_c", "89", "slowdown_temperature_c", 89),
        ("power_W", "300.5", "power_w", 300.5),
        ("watts", "300", "power_w", 300),
        ("power", "300500", "power_w", 300.5),
        ("pwr_cap_mw", "700000", "power_limit_w", 700),
        ("clk_sm_mhz", "1980", "sm_clock_mhz", 1980),
        ("core clock", "1.98", "sm_clock_mhz", 1980),
        ("mem_clock", "2619", "memory_clock_mhz", 2619),
        ("throttle_reasons", "0x0000000000000044", "clock_reasons", 0x44),
        ("throttle_mask", "68", "clock_reasons", 0x44),
        ("hw_thermal_slowdown", "True", "clock_reasons", 0x40),
        ("power_capped", "1", "clock_reasons", 4),
        ("power_cap", "0", "clock_reasons", 0),
        ("throttle_active", "0x20", "clock_reasons", 0x20),
        ("memory_used_MiB", "12.5", "memory_used_mib", 12.5),
        ("gpu_util (0-1)", "1", "utilization_pct", 100),
        ("sclk_mhz", "1500", "sm_clock_mhz", 1500),
        ("pcie_tx_kbs", "1024", "pcie_tx_mib_s", 1),
        ("nvlink_errors", "5", "nvlink_crc_errors", 5),
        ("pcie_link_width", "x8", "pcie_width", 8),
        ("pcie_width_max", "16", "max_pcie_width", 16),
        ("pcie_gen", "4", "pcie_generation", 4),
        ("pcie_replay_count", "7", "pcie_replays", 7),
        ("pcie_rx_KBps", "2048", "pcie_rx_mib_s", 2),
        ("NVLink TX (GB/s)", "2", "nvlink_tx_mib_s", 2048),
        ("nvlink_crc_errors", "3", "nvlink_crc_errors", 3),
        ("ecc_sbe", "12", "ecc_corrected", 12),
        ("uncorrectable_ecc_errors", "1", "ecc_uncorrected", 1),
        ("remapped_rows.pending", "Yes", "remap_pending", 1),
        ("row_remap_failure", "0", "remap_failed", 0),
        ("remapped_rows_uncorrectable", "2", "remapped_rows_uncorrected", 2),
        ("gpu_recovery_action", "Reboot", "recovery_action", 2),
    ],
)
def test_a_column_is_understood(read, title, cell, metric, value):
    assert read(f"timestamp,index,{title}\n{T0_S},0,{cell}\n").last()[metric] == pytest.approx(value)


@pytest.mark.parametrize(
    "title",
    [
        "cpu_util",
        "cpu_temp_c",
        "ram_used_gb",
        "fan_speed_pct",
        "peak_memory_mb",
        "power_pct",
        "utilization.jpeg",
        "loss",
        "power.max_limit",
        "clocks.applications.graphics",
        "pcie_rx",
        "memory_pct",
        "step_time_s",
        "epoch",
        "throttled",
        "gpu_100ms_flops",
        "disk_used_gb",
    ],
)
def test_what_is_not_surely_the_gpus_is_ignored_aloud(read, title):
    result = read(f"timestamp,index,power.draw,{title}\n{T0_S},0,300,55\n")
    assert result.last() == {"power_w": 300}
    assert f"columns not used: {title}" in result.said


def test_memory_between_the_cpus_columns_and_the_gpus_is_the_hosts(read):
    assert read(f"ts,cpu_pct,mem_used_gb,gpu_pct\n{T0_S},5,200,80\n").last() == {"utilization_pct": 80}


def test_counters_are_neither_times_nor_gpus(read, write):
    table = "index,sample,gpu_id,util\n" + "".join(f"{row},{row // 2},{row % 2},50\n" for row in range(40))
    assert "--interval" in refusal("analyze", write(table))
    assert len(read(table, interval_s=1).recording.gpus) == 2


def test_points_group_thousands_only_beside_semicolons(read):
    table = f"time;gpu_mem_used\n{T0_S};41.234\n"
    assert read(table).last() == {"memory_used_mib": 41_234}
    assert read(table.replace(";", ",")).last() == {"memory_used_mib": pytest.approx(41.234 * 1024)}


def test_a_ratio_shows_even_after_a_long_idle_start(read):
    rows = "".join(f"{T0_S + s},0,{0 if s < 25_000 else 0.75}\n" for s in range(25_002))
    result = read("time,gpu,util\n" + rows)
    assert result.last() == {"utilization_pct": 75}
    assert "util as utilization.gpu from 0 to 1" in result.said


def test_the_command_says_how_it_read_and_takes_a_correction(write):
    path = write(f"time,card,load,heat,fan\n{T0_S},0,0.5,61,30\n")
    said = run("analyze", path).stderr
    assert "card as the GPU's index; load as utilization.gpu from 0 to 1" in said
    assert "columns not used: heat and fan" in said
    last = analyze(path, "--columns", "load=utilization.gpu,heat=temperature.gpu")["gpus"][0]["last"]
    assert (last["utilization_pct"], last["temperature_c"]) == (0.5, 61)
    assert "renames laod" in refusal("analyze", path, "--columns", "laod=utilization.gpu")


@pytest.mark.parametrize(
    ("titles", "first", "second", "start_s"),
    [
        ("date,time", "2026-03-02,09:00:00", "2026-03-02,09:00:05", T0_S),
        ("date,time", "2 March 2026,9:00:00 AM", "2 March 2026,9:00:05 AM", T0_S),
        ("Date,Time", "46083,09:00:00", "46083,09:00:05", T0_S),
        ("time", "46083.375", "46083.37505787", T0_S),
        ("time", "46083.375", "46088.375", 46083.375),
        ("elapsed_s,wall_time", f"0,{T0_S}.0", f"5,{T0_S + 5}.0", T0_S),
        ("ts", "20260302_090000", "20260302_090005", T0_S),
        ("elapsed_ms", "1000", "6000", 1),
        ("t", "0.5", "5.5", 0.5),
        ("time", "23:59:58", "00:00:03", 86_398),
    ],
)
def test_times_of_every_make(read, titles, first, second, start_s):
    assert read(f"{titles},gpu_util\n{first},50\n{second},50\n").times_s() == [start_s, start_s + 5]


@pytest.mark.parametrize(
    ("cells", "field"),
    [
        (("cuda:0", "cuda:1"), "index"),
        (("GPU-aa", "GPU-bb"), "uuid"),
        (("0000:3B:00.0", "0000:4C:00.0"), "pci"),
    ],
)
def test_a_column_called_gpu_is_recognised_by_its_cells(read, cells, field):
    gpus = read("time,gpu,util\n" + "".join(f"{T0_S},{cell},50\n" for cell in cells)).recording.gpus
    assert len({getattr(gpu.info, field) for gpu in gpus} - {None}) == 2


DMON_TITLES = (
    "gpu pwr gtemp mtemp sm mem enc dec mclk pclk pviol tviol fb bar1 sbecc dbecc pci rxpci txpci smutil"
)
DMON_UNITS = "Idx W C C % % % % MHz MHz % bool MB MB errs errs errs MB/s MB/s GPM:%"
DMON_ROW = "611 63 - 99 61 0 0 2619 1980 40 1 71234 5 3 0 7 412 209713 88"


@pytest.mark.parametrize(
    ("titles", "units", "stamp", "start_s"),
    [
        ("", "", "", 0),
        ("Time", "HH:MM:SS", "09:00:0{}", 9 * 3600),
        ("Date Time", "YYYYMMDD HH:MM:SS", "20260302 09:00:0{}", T0_S),
    ],
)
@pytest.mark.parametrize("gap", ["    ", ", "])
def test_dmon(read, titles, units, stamp, start_s, gap):
    lines = []
    for second in (0, 2, 4):
        lines += [f"#{titles} {DMON_TITLES}", f"#{units} {DMON_UNITS}"] * (second != 2)
        lines += [f"{stamp.format(second)} {gpu} {DMON_ROW}".strip() for gpu in (0, 1)]
    result = read("".join(re.sub("(?<!#) ", gap, line) + "\n" for line in lines), interval_s=2)
    assert (result.times_s(), result.recording.skipped_lines) == ([start_s, start_s + 2, start_s + 4], 0)
    assert result.last(1) == {
        "power_w": 611,
        "temperature_c": 63,
        "utilization_pct": 99,
        "memory_activity_pct": 61,
        "encoder_pct": 0,
        "decoder_pct": 0,
        "memory_clock_mhz": 2619,
        "sm_clock_mhz": 1980,
        "clock_reasons": 0x24,
        "memory_used_mib": 71_234,
        "ecc_corrected": 3,
        "ecc_uncorrected": 0,
        "pcie_replays": 7,
        "pcie_rx_mib_s": 412,
        "sm_activity_pct": 88,
    }


def test_dcgmi_dmon(read):
    result = read(
        "#Entity  GRACT  POWER  FBUSD\nID\nGPU 1  0.912  241.3  18342\nGPU 0  N/A  60.0  0\n" * 2,
        interval_s=1,
    )
    assert result.last(1) == {
        "engine_activity_pct": 91.2,
        "utilization_pct": 91.2,
        "power_w": 241.3,
        "memory_used_mib": 18_342,
    }
    assert (result.recording.samples, result.recording.skipped_lines) == (4, 0)


def test_a_table_of_processes_is_refused(write):
    pmon = "# gpu pid type sm mem enc dec command\n# Idx # C/G % % % % name\n 0 411 C 99 8 - - python\n"
    assert "processes, not GPUs" in refusal("analyze", write(pmon), "--interval", 1)


def section(name, heading):
    text = public_data(f"snapshots/{name}").read_text()
    return text.partition(f"# load :: {heading}")[2].split("#" * 80)[1]


def test_what_a_real_h200_answers(read):
    assert read(section("smi-capture-h200-590.txt", "dmon"), interval_s=1).last()["power_w"] == 630
    everything = read(section("smi-capture-h200-590.txt", "query-gpu"))
    assert "--columns OLD=NEW" not in everything.said
    assert everything.last().keys() >= {
        "memory_activity_pct",
        "memory_temperature_c",
        "temperature_margin_c",
        "pcie_width",
        "max_pcie_width",
        "pcie_generation",
        "ecc_corrected",
        "ecc_uncorrected",
        "remap_pending",
        "remap_failed",
        "remapped_rows_corrected",
        "recovery_action",
    }


def test_dcgms_names_give_what_the_collector_sends(read):
    page = public_data("snapshots/dcgm-l4-580.prom").read_text()
    series = re.findall(r"(?m)^(DCGM\w+)\{.*\} (\S+)", page)
    table = "timestamp,__name__,gpu,value\n" + "".join(f"{T0_S},{name},0,{value}\n" for name, value in series)
    assert read(table).last() == pytest.approx(read_page(page)[0].metrics, abs=0.01)


TIDY = [(T0_S + 10 * step, gpu, 90 - gpu, 300 + step) for step in range(3) for gpu in (0, 1)]
SHAPES = {
    "GPUs side by side": "time,cpu_pct,gpu0_util,gpu0_power_w,gpu1_util,gpu1_power_w\n"
    + "".join(f"{a[0]},5,{a[2]},{a[3]},{b[2]},{b[3]}\n" for a, b in zip(TIDY[::2], TIDY[1::2], strict=True)),
    "series after series": "timestamp,metric,gpu,job,value\n"
    + "".join(
        f"{row[0]},DCGM_FI_DEV_{name},{row[1]},dcgm-exporter,{row[at]}\n"
        for at, name in [(2, "GPU_UTIL"), (3, "POWER_USAGE")]
        for row in sorted(TIDY, key=lambda row: row[1])
    ),
    "one metric a row, moments apart": "time,gpu_id,name,value,unit\n"
    + "".join(f"{t},{gpu},util,{util},%\n{t}.02,{gpu},power,{w * 1000},mW\n" for t, gpu, util, w in TIDY),
}


@pytest.mark.parametrize("name", SHAPES)
def test_other_shapes_give_the_same_samples(read, name):
    tidy = "timestamp,index,utilization.gpu,power.draw\n" + "".join(
        ",".join(map(str, row)) + "\n" for row in TIDY
    )
    assert read(SHAPES[name]).events(Samples) == read(tidy).events(Samples)


def test_too_many_single_readings_are_refused(write, monkeypatch):
    monkeypatch.setattr(reshaping, "MAX_SINGLE_READINGS", 5)
    assert "limit of 5 rows" in refusal("analyze", write(SHAPES["series after series"]))


def with_trouble(line_for_gpu_1, steps=range(3, 6)):
    lines = ["timestamp, index, utilization.gpu [%], power.draw [W]"]
    for step in range(9):
        for gpu in range(3):
            row = f"{T0_S + 10 * step}, {gpu}"
            lines.append(line_for_gpu_1.format(row) if gpu == 1 and step in steps else f"{row}, 99 %, 600 W")
    return "".join(f"{line}\n" for line in lines if line)


@pytest.mark.parametrize(
    ("line", "kind"),
    [
        ("{}, [GPU is lost], [GPU is lost]", "gpu_lost"),
        ("{}, [GPU requires reset], 70 W", "gpu_unreadable"),
        ("{}, [Unknown Error], ERR!", "gpu_unreadable"),
        ("Unable to determine the device handle for GPU1: 0000:3B:00.0: Unknown Error", "gpu_lost"),
        ("Unable to determine the device handle for GPU 0000:3B:00.0: GPU is lost.  Reboot", "gpu_lost"),
        ("", None),
    ],
)
def test_a_gpu_that_cannot_be_read_stays_in_the_inventory_and_out_of_the_samples(read, line, kind):
    result = read(with_trouble(line))
    assert {len(inventory.gpus) for _, inventory in result.events(Inventory)} == {3}
    seen_s = [time_ms // 1000 - T0_S for time_ms, samples in result.events(Samples) if "1" in samples.gpus]
    assert seen_s == [0, 10, 20, 60, 70, 80]
    assert not any(isnan(value) for _, samples in result.events(Samples) for value in samples.values)
    statuses = result.events(Status)
    assert [[(p.kind, p.gpu) for p in status.problems] for _, status in statuses] == (
        [[(kind, "1")], []] if kind else []
    )
    if kind:
        assert statuses[0][0] // 1000 - T0_S in (30, 40)
        assert statuses[1][0] // 1000 - T0_S == 60


def test_errors_that_replace_every_row_move_the_clock_on(read):
    rows = "".join(f"{T0_S + 10 * step}, 0, 99\n" for step in range(3))
    error = "Unable to determine the device handle for GPU0000:3B:00.0: Unknown Error\n"
    result = read("timestamp, index, utilization.gpu\n" + rows + error * 30)
    assert (result.recording.samples, result.times_s()[-1]) == (3, T0_S + 320)
    assert {status.problems[0].kind for _, status in result.events(Status)} == {"gpu_lost"}


def test_rows_with_no_time_stay_in_step_after_a_gpu_has_missed_some(read):
    rows = "".join(f"{gpu}, 99\n" for step in range(9) for gpu in range(2) if not (gpu and 3 <= step < 6))
    time_ms, last = read("index, utilization.gpu\n" + rows, interval_s=1).events(Samples)[-1]
    assert (time_ms, last.gpus) == (8000, ("0", "1"))
