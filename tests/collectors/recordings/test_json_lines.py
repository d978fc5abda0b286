"""`collect --output`, and what `analyze` and `replay` make of its files."""

import gzip
import json
import re
import resource
import signal
import subprocess

import pytest

from schemas.events import RecordingEnded
from schemas.wire import encode_message
from tests.support.commands import COMMAND, alerts, analyze, refusal, run, run_json, service, spawn
from tests.support.scenarios import troubled_fleet
from tests.support.services import wait_for

XID = "NVRM: Xid (PCI:0000:1a:00): 79, GPU has fallen off the bus."


@pytest.fixture(scope="module")
def lines():
    return [
        f'{{"time_ms":{time_ms},"message":{encode_message(message).decode()}}}\n'
        for time_ms, message in troubled_fleet()
        if not isinstance(message.event, RecordingEnded)
    ]


def seqs(*paths):
    return [json.loads(line)["message"]["seq"] for path in paths for line in path.read_text().splitlines()]


def wait_for_more(node):
    count = len(node.events("samples"))
    wait_for(lambda: len(node.events("samples")) > count + 2, "samples")


def test_a_collectors_file_gives_the_same_by_analyze_and_by_replay(node, account):
    account.use_plain().allow_everything()
    with service(node.folder / "collect.log", "collect", "--output", node.output):
        wait_for_more(node)
        node.log(XID)
        wait_for(lambda: node.events("xid"), "the Xid")
    # With a new spool it has lost its place in the kernel log, and reports the Xid again.
    with service(node.folder / "collect.log", "collect", "--output", node.output, "--state-dir", "another"):
        wait_for(lambda: len(node.events("xid")) > 1, "the Xid again")
        wait_for_more(node)

    expected = analyze(node.output, "--cluster", "lab", "--price", 3600)
    assert alerts(expected) == [("xid", [0])]
    assert [each["count"] for each in expected["xids"]] == [1]
    assert "1 message counted once: repeated" in run("analyze", node.output).stderr
    assert float(expected["cost"]["total_usd"]) > 1

    assert run("replay", node.output, "--cluster", "lab").returncode == 0
    spawn("process", "--drain", "--price", 3600)
    assert run_json("incidents")["incidents"] == expected["incidents"]
    assert run_json("cost") == {"cost": expected["cost"], "lines": expected["cost_by_workload"]}


def test_a_rotated_file_is_followed_by_a_new_one(node):
    with service(node.folder / "collect.log", "collect", "--output", node.output) as collector:
        wait_for_more(node)
        rotated = node.output.rename(node.output.with_suffix(".1"))
        wait_for_more(node)
        collector.send_signal(signal.SIGTERM)
        assert collector.wait(60) == 0
    written = seqs(rotated, node.output)
    assert written == list(range(1, len(written) + 1))


def test_a_disk_that_fills_and_is_freed_costs_no_line_and_tears_none(node):
    command = [*COMMAND, "collect", "--output", node.output]
    collector = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
    try:
        wait_for_more(node)
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.prlimit(collector.pid, resource.RLIMIT_FSIZE, (node.output.stat().st_size + 100, limits[1]))
        assert any("events wait in the spool" in line for line in collector.stderr)
        node.log(XID)
        resource.prlimit(collector.pid, resource.RLIMIT_FSIZE, limits)
        wait_for(lambda: node.events("xid"), "the Xid")
        collector.send_signal(signal.SIGTERM)
        assert collector.wait(60) == 0
    finally:
        collector.kill()
        collector.communicate()
    written = seqs(node.output)
    assert written == list(range(1, len(written) + 1))


def test_a_torn_last_line_takes_no_other_with_it(node, lines):
    node.output.write_text(lines[0][:40])
    spawn("collect", "--output", node.output, "--duration", 0)
    result = analyze(node.output)
    assert (result["skipped_lines"], len(result["gpus"])) == (1, 2)
    assert json.loads(node.output.read_text().splitlines()[1])["message"]["seq"] == 1


def _sorted_and_spaced(lines):
    return "".join(json.dumps(json.loads(line), sort_keys=True) + "\n" for line in lines)


SAVED_AS = {
    "rotated, newest first": lambda lines: ["".join(lines[301:]), "".join(lines[:301])],
    "overlapping": lambda lines: ["".join(lines[:400]), "".join(lines[300:])],
    "written twice after a crash": lambda lines: ["".join(lines[:400] + lines[390:])],
    "gzip": lambda lines: [gzip.compress("".join(lines).encode())],
    "windows": lambda lines: ["".join(lines).replace("\n", "\r\n").encode("utf-16")],
    "joined with their marks": lambda lines: ["\ufeff" + "".join(lines[:9]) + "\ufeff" + "".join(lines[9:])],
    "pasted": lambda lines: ["```json\n# from gpu-1\n" + "".join(lines) + "```\n"],
    "numbers with a point": lambda lines: [re.sub(r'(_ms":\d+)', r"\1.0", "".join(lines))],
    "sorted keys": lambda lines: [_sorted_and_spaced(lines)],
}


@pytest.mark.parametrize("way", SAVED_AS)
def test_how_the_lines_were_saved_changes_nothing(lines, write, way):
    expected = analyze(write("".join(lines), "plain.jsonl"))
    assert alerts(expected)
    files = [write(content, f"{number}.jsonl") for number, content in enumerate(SAVED_AS[way](lines))]
    assert analyze(*files) == expected


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda text: text.replace('"v":1', '"v":2'), "$.message.v"),
        (lambda text: text.replace('"time_ms":', '"time_ms":-'), "time is out of range"),
        (lambda text: json.dumps([*map(json.loads, text.splitlines())], indent=2), "jq -c"),
        (lambda text: json.dumps([*map(json.loads, text.splitlines())]), "jq -c"),
        (lambda text: json.dumps(json.loads(text.splitlines()[0]), indent=2), "jq -c"),
    ],
    ids=["newer", "negative time", "indented list", "list", "indented"],
)
def test_a_file_with_no_good_line_is_refused_with_the_cause(lines, write, change, cause):
    assert cause in refusal("analyze", write(change("".join(lines[:5])), "node.jsonl"))
