"""Each kind of file tells of a GPU's health in its own words, and all of them come to the same alert."""

import pytest

from tests.support.commands import analyze
from tests.support.node import dcgm_row

JOINED = "<state>Completed</state><status>Success</status>"


def fabric(health):
    return f"<fabric>{JOINED}<health>{health}</health></fabric>"


def as_xml(elements):
    gpu = f'<gpu id="0000:1a:00.0"><utilization><gpu_util>0 %</gpu_util></utilization>{elements}</gpu>'
    return f"<nvidia_smi_log><timestamp>Mon Mar  2 09:00:00 2026</timestamp>{gpu}</nvidia_smi_log>\n"


def as_table(cells):
    lines = (
        ["timestamp", "index", "utilization.gpu", *cells],
        ["2026/03/02 09:00:00", "0", "0", *cells.values()],
    )
    return "".join(", ".join(line) + "\n" for line in lines)


def as_page(name, value):
    return dcgm_row("GPU_UTIL", 0) + dcgm_row(name, value)


# By cause. The empty one is health.
FILES = {
    "": [
        as_xml(fabric("<summary>Healthy</summary><bandwidth>Full</bandwidth>")),
        as_xml("<fabric><state>Not Supported</state><status>N/A</status></fabric>"),
        as_xml("<ecc_errors><aggregate><dram_uncorrectable>9</dram_uncorrectable></aggregate></ecc_errors>"),
        as_table({"fabric.state": "Completed", "fabric.status": "[Insufficient Permissions]"}),
        as_table({"fabric.state": "[N/A]", "fabric.status": "[Unknown Error]"}),
        as_table({"fabric.health.incorrect_configuration": "None", "gpu_recovery_action": "None"}),
        as_table({"ecc.errors.uncorrected.aggregate.total": "9"}),
        as_table({"ecc_uncorrected_aggregate": "9"}),
        as_table({"ecc.errors.uncorrected.volatile.total": "4294967295"}),
        as_table({"fabric_health_mask": "0x1AA"}),
        as_page("ECC_DBE_AGG_TOTAL", 9),
        as_page("ECC_DBE_VOL_TOTAL", 0x7FFFFFFFFFFFFFF2),
        as_page("ECC_DBE_VOL_TOTAL", 0x7FFFFFF2),
        as_page("FABRIC_MANAGER_STATUS", 0),
        as_page("FABRIC_HEALTH_MASK", 0x1AA),
    ],
    "fabric not joined": [
        as_xml("<fabric><state>In Progress</state><status>N/A</status></fabric>"),
        as_table({"fabric.state": "Not Started"}),
        as_table({"fabric_state": "In Progress"}),
        as_page("FABRIC_MANAGER_STATUS", 2),
    ],
    "fabric registration failed": [
        as_xml("<fabric><state>Completed</state><status>Unknown Error</status></fabric>"),
        as_table({"fabric.state": "Completed", "fabric.status": "Insufficient Resources"}),
        as_page("FABRIC_MANAGER_STATUS", 4),
    ],
    "fabric unhealthy": [
        as_xml(fabric("<summary>Unhealthy</summary>")),
        as_table({"fabric.health.summary": "Unhealthy"}),
        as_page("FABRIC_HEALTH_SUMMARY", 2),
    ],
    "fabric degraded": [
        as_xml(fabric("<bandwidth>Degraded</bandwidth><route_unhealthy>False</route_unhealthy>")),
        as_table({"fabric.health.summary": "Limited Capacity"}),
        as_page("FABRIC_HEALTH_MASK", 0x1A9),
    ],
    "fabric route unhealthy": [as_table({"fabric.health.route_unhealthy": "True"})],
    "fabric misconfigured": [
        as_xml(fabric("<incorrect_configuration>No Partition</incorrect_configuration>"))
    ],
    "reset needed": [
        as_xml("<gpu_recovery_action>Reset</gpu_recovery_action>"),
        as_xml("<gpu_reset_status><reset_required>Yes</reset_required></gpu_reset_status>"),
        as_table({"gpu_recovery_action": "GPU Reset Required"}),
        as_page("GET_GPU_RECOVERY_ACTION", 1),
        as_page("GPU_RECOVERY_ACTION", 1),
    ],
    "drain and reset needed": [
        as_table({"gpu_recovery_action": "Drain and Reset"}),
        as_table({"reset_status.reset_required": "Yes", "reset_status.drain_and_reset_recommended": "Yes"}),
    ],
    "page retirement pending": [
        as_xml("<retired_pages><pending_blacklist>Yes</pending_blacklist></retired_pages>"),
        as_table({"retired_pages.pending": "Yes"}),
        as_table({"pending_retired_pages": "1"}),
        as_page("RETIRED_PENDING", 1),
        as_page("PAGE_RETIRED_PENDING", 2),
    ],
    "repair pending": [as_xml("<ecc_errors><tpc_repair_pending>Yes</tpc_repair_pending></ecc_errors>")],
    "SRAM errors over the limit": [
        as_table({"ecc.errors.uncorrected.aggregate.sram.thresholdExceeded": "Yes"}),
        as_page("SRAM_EXCEEDED", 1),
    ],
    "unrepairable memory": [as_page("MEMORY_UNREPAIRABLE_FLAG", 1)],
    "earlier uncorrectable ECC": [
        as_xml("<ecc_errors><volatile><dram_uncorrectable>1</dram_uncorrectable></volatile></ecc_errors>"),
        as_table({"ecc.errors.uncorrected.volatile.total": "1"}),
        as_page("ECC_DBE_VOL_TOTAL", 1),
    ],
}


@pytest.mark.parametrize("cause", FILES)
def test_one_snapshot_gives_its_cause(cause, write):
    for text in FILES[cause]:
        result = analyze(write(text))
        assert ([each["cause"] for each in result["incidents"]], result["skipped_lines"]) == (
            [cause] if cause else [],
            0,
        ), text


@pytest.mark.parametrize("count", [2**31, 2**32, 2**47 - 1])
def test_a_large_count_is_kept_to_the_last_digit(count, write):
    volatile = (
        f"<ecc_errors><volatile><dram_uncorrectable>{count}</dram_uncorrectable></volatile></ecc_errors>"
    )
    table = as_table({"ecc.errors.uncorrected.volatile.total": str(count)})
    for text in (as_xml(volatile), table, as_page("ECC_DBE_VOL_TOTAL", count)):
        (incident,) = analyze(write(text))["incidents"]
        assert incident["facts"]["earlier_uncorrected_errors"] == count
        assert f"{count:,} uncorrectable" in incident["summary"]


def test_an_unknown_word_for_the_fabric_is_no_fault_and_costs_no_sample(write):
    whole = as_table({"fabric.state": "Completed", "fabric.status": "Success"})
    result = analyze(write(whole + "2026/03/02 09:00:30, 0, 0, Completed, Succ"))
    assert (result["incidents"], result["samples"]) == ([], 2)
