"""Damaged files of every form are read, or refused in one line. FUZZ_ROUNDS=5000 makes a long run of it."""

import os
import random
import re
from math import isfinite

import pytest

from collectors.recordings.options import ReadOptions
from collectors.recordings.recording import Recording
from schemas.errors import UserError
from stream_jobs.pipeline.settings import DetectionSettings
from stream_jobs.runner import MemoryRun
from tests.support import amd, exporter_series
from tests.support.scenarios import Scenario
from tests.support.smi_text import queries, screens
from tests.support.smi_xml import reports

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 40))
SCENARIO = Scenario(1, 2, every_s=30)
SERIES = exporter_series.served(SCENARIO)
SLICED = [
    each._replace(labels=each.labels | {"GPU_I_ID": "1", "GPU_I_PROFILE": "3g.40gb"}) for each in SERIES
]
SEEDS = {
    "table": SCENARIO.csv(workload=True),
    "home-made": "Zeit\nts;gpu0_util;gpu1_util;gpu0_temp_c\n"
    "13.03.2026 09:00;0,5;1;40\n13.03.2026 09:01;0;1;41\n",
    "dmon": "#Date Time gpu pwr gtemp sm\n#YYYYMMDD HH:MM:SS Idx W C %\n"
    + "".join(f" 20260302 09:00:0{n // 2} {n % 2} 300 60 99\n" for n in range(6)),
    "dcgmi": "#Entity GRACT SMACT FBUSD\nID\n" + "GPU 0 0.9 0.8 4000\nGPU-I 1 0.5 0.4 N/A\nGPU 1 0 0 0\n" * 3,
    "xml": "".join(reports(SCENARIO)),
    "screen": "".join(screens(SCENARIO)),
    "query": "".join(queries(SCENARIO)),
    "pages": "".join(f"{time_ms // 1000}\n{page}" for time_ms, page in exporter_series.pages(SLICED).items()),
    "stamped": exporter_series.stamped_lines(exporter_series.scraped(SERIES)),
    "long": exporter_series.one_metric_a_row(SLICED),
    "wide": exporter_series.one_series_a_column(SERIES),
    "AMD pages": exporter_series.stamped_lines(amd.served(SCENARIO, "cpx")),
    "amd-smi": amd.monitor_screen(SCENARIO),
    "amdgpu": "[ 9.1] amdgpu 0000:10:00.0: 2 new uncorrectable hardware errors detected in umc block\n"
    "[ 9.2] amdgpu 0000:10:00.0: amdgpu: Saved bad pages 176 reaches threshold value 128\n",
    "kernel log": "Mar  2 09:00:00 n1 kernel: [   12.5] Linux version 6.8.0\n"
    "[Mon Mar  2 09:03:00 2026] NVRM: Xid (PCI:0000:11:00): 31, pid=7, name=python, MMU Fault\n"
    "4,900,73000000,-;NVRM: GPU 0000:10:00.0: GPU has fallen off the bus.\n"
    '{"__REALTIME_TIMESTAMP":"1772442300000000","_HOSTNAME":"n1","MESSAGE":"NVRM: Xid (0000:10:00): 48"}\n',
}
NUMBERS = [
    "0",
    "-1",
    "1e999",
    "1e-999",
    "NaN",
    "-Inf",
    "9" * 19,
    "9" * 400,
    "1" * 5000,
    "0x",
    "1,5",
    "٣",
    "²",
]
MARKS = [
    *"\n\r\0\t ,;\"'\\{}<>&=#[]:/%",
    "\ufeff",
    "\ud800",
    "\u2028",
    "N/A",
    "[GPU is lost]",
    "<![CDATA[",
    "",
]


def damaged(text, chance):
    for _ in range(chance.randint(1, 4)):
        pieces = re.findall(chance.choice([r"\w+|\W", r"\d+|\D+", r".*\n|.+"]), text) or [""]
        at, other = chance.randrange(len(pieces)), chance.choice(pieces)
        match chance.randrange(6):
            case 0:
                text = text.replace(pieces[at], chance.choice([other, *NUMBERS]))[:100_000]
                continue
            case 1:
                del pieces[at + 1 :]
            case 2:
                pieces[at] = chance.choice(NUMBERS)
            case 3:
                pieces[at] += chance.choice(MARKS) * chance.choice([1, 1, 3000])
            case 4:
                pieces[at] = chance.choice(MARKS)
            case 5:
                pieces.insert(at, other)
        text = "".join(pieces)
    return text.encode("utf-8", "surrogatepass")


@pytest.mark.timeout(300 + ROUNDS)
@pytest.mark.parametrize("form", SEEDS)
def test_a_damaged_file_is_evaluated_or_refused_in_one_line(write, form):
    evaluated, refusals = 0, []
    for number in range(ROUNDS):
        path = write(damaged(SEEDS[form], random.Random(f"{form} {number}")))
        try:
            recording = Recording(
                [path], ReadOptions(interval_s=1 if form == "dcgmi" or number % 4 == 0 else None)
            )
        except UserError as error:
            refusals.append(str(error))
            continue
        events = list(recording.records())
        assert [each.time_ms for each in events] == sorted(each.time_ms for each in events)
        assert all(value is None or isfinite(value) for gpu in recording.gpus for value in gpu.last.values())
        MemoryRun("test", DetectionSettings()).run(events).incidents()
        evaluated += 1
    assert evaluated > ROUNDS / 4
    assert [each for each in refusals if "\n" in each or len(each) > 600] == []
