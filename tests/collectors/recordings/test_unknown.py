"""A refusal offers only advice that works."""

import re

import pytest

from collectors.recordings.unknown import HOW_TO_RECORD
from tests.support.commands import analyze, refusal

OTHER_TOOLS = {
    "gpustat": "n1  Mon Mar  2 09:00:00 2026\n"
    + "[0] NVIDIA A100-SXM4-80GB | 45°C,  97 % | 40000 / 81920 MB | ann(39000M)\n" * 4,
    "nvidia-smi -L": "GPU 0: NVIDIA H200 (UUID: GPU-1d82f4df-3cf9-150d-088b-52f18f8654e1)\n",
    "nvidia-smi nvlink": "GPU 0: NVIDIA H200\n" + "\t Link 0: 26.562 GB/s\n" * 18,
    "nvidia-smi pmon": "# gpu  pid  type  sm  mem  command\n"
    "# Idx  #  C/G  %  %  name\n  0  42  C  99  30  python\n",
    "nvidia-smi through grep": "| N/A   33C    P0    71W / 700W |   4MiB / 81559MiB |   0%   Default |\n" * 9,
    "tegrastats": "03-02-2026 09:00:00 RAM 2448/7620MB CPU [1%@7,0%@729,0%@729,off] GR3D_FREQ 0% gpu@46C\n"
    * 9,
    "hl-smi": "| HL-SMI Version:                              hl-1.16.0-fw-50.1.2.0          |\n"
    "| AIP  Name        Persistence-M| Bus-Id        Disp.A | Volatile Uncorr. ECC |\n"
    "| Fan  Temp  Perf  Pwr:Usage/Cap|         Memory-Usage | AIP-Util  Compute M. |\n"
    "|   0  HL-225              N/A  | 0000:33:00.0     N/A |                   0  |\n"
    "| N/A   26C   N/A    88W / 600W |    768MiB / 98304MiB |     0%           N/A |\n",
    "xpu-smi -q": "=XPU-SMI LOG=\nGPU 0000:03:00.0\n    Temperature\n        GPU Current Temp : 40 C\n",
    "dcgmi diag": "+---+\n| Diagnostic | Result |\n| Metric | Value |\n| PCIe | Fail - GPU: 1 |\n",
    "a training log": "step 7, loss 2.5, lr 0.0003, 4000 tok/s\n" * 30,
}


@pytest.mark.parametrize("tool", OTHER_TOOLS)
def test_another_tools_output_is_shown_how_to_record_and_offered_no_flag(write, tool):
    said = refusal("analyze", write(OTHER_TOOLS[tool]))
    assert HOW_TO_RECORD in said
    assert not re.search("--columns|--interval", said)


def test_every_field_that_the_advice_names_is_read(write):
    titles = re.search(r"--query-gpu=(\S+)", HOW_TO_RECORD)[1]
    row = "2026/03/02 09:00:00.000, 0, NVIDIA H200, 99 %, 40 %, 9000 MiB, 143771 MiB, 60, 650.5 W, 1980 MHz"
    (gpu,) = analyze(write(f"{titles}\n{row}\n"))["gpus"]
    assert (gpu["model"], list(gpu["last"].values())) == ("NVIDIA H200", [99, 9000, 60, 650.5, 1980])


@pytest.mark.parametrize("row", ["2026/03/02 09:00:0{}.000, 0, 99 %\n", "0, 9{}\n", "  0   9{}\n"])
def test_the_flags_that_a_table_with_no_header_is_offered_work(write, row):
    path = write("".join(map(row.format, range(5))))
    flags = re.search(r"as in (.*?)\. If not", refusal("analyze", path))[1]
    assert analyze(path, *flags.split())["samples"] == 5


def test_nvidia_smis_own_failure_is_sent_to_the_kernel_log(write):
    assert "sudo dmesg -T" in refusal("analyze", write("$ nvidia-smi\nNo devices were found\n"))
