"""Has real promtool judge metrics and queries."""

import json
import shutil
import subprocess

from prometheus_client.parser import text_string_to_metric_families

from tests.support.requirements import ROOT, missing

DEPLOYED = ROOT / "deploy" / "monitoring"


def promtool(*arguments, stdin=None):
    if not shutil.which("promtool"):
        missing("promtool, from Debian's package prometheus")
    command = ["promtool", *map(str, arguments)]
    done = subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stdout + done.stderr


def samples_in(page):
    return [sample for family in text_string_to_metric_families(page) for sample in family.samples]


def assert_answers(folder, pages, answers):
    """`pages` are scrapes by instance. `answers` has each query's one value, or None for no series."""

    def series(instance, sample):
        labels = {name: value for name, value in sample.labels.items() if value} | {"instance": instance}
        listed = ",".join(f"{name}={json.dumps(value)}" for name, value in labels.items())
        return {"series": f"{sample.name}{{{listed}}}", "values": f"{sample.value:f}"}

    test = {
        "interval": "1m",
        "input_series": [series(name, each) for name, page in pages.items() for each in samples_in(page)],
        "promql_expr_test": [
            {
                "expr": query,
                "eval_time": "0m",
                "exp_samples": [] if value is None else [{"labels": "{}", "value": value}],
            }
            for query, value in answers.items()
        ],
    }
    (folder / "queries.yaml").write_text(json.dumps({"tests": [test]}))
    promtool("test", "rules", folder / "queries.yaml")
