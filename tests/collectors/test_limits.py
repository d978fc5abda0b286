"""What a collector of an exporter reports, with no privileges."""

import asyncio
import json
import os
from contextlib import closing
from types import SimpleNamespace

from msgspec.structs import replace

from collectors import limits
from collectors.agent import Agent
from collectors.publishing.spool import Spool
from collectors.settings import CollectSettings
from schemas.cluster import Problem
from tests.support.node import dcgm_row, exporter
from tests.support.promql import DEPLOYED, promtool
from warpvane.services.monitoring.collectors import AgentProbe
from warpvane.settings.all import load_settings


def problems_in_metrics(settings):
    async def poll_once(agent):
        running = asyncio.create_task(agent.run(stop := asyncio.Event()))
        while not (agent.last_poll or running.done()):
            await asyncio.sleep(0.01)
        stop.set()
        await running

    with closing(Spool(None, 1 << 20, "")) as spool:
        agent = Agent(settings, spool, SimpleNamespace(problem=None, log_at=lambda _: None))
        asyncio.run(poll_once(agent))
        metrics = {each.name: each.values for each in AgentProbe(spool, agent, 1).metrics()}
    return metrics["node_problems"]


def test_collector_blind_fires_only_where_a_kernel_log_was_named(node, monkeypatch, tmp_path):
    node.kernel_log.unlink()
    settings = load_settings(None, os.environ, {}).collect
    with exporter(dcgm_row("GPU_UTIL", 90)) as server:
        problems = {"named": problems_in_metrics(replace(settings, dcgm_url=server.url))}
        monkeypatch.setattr(limits, "DEFAULTS", settings)
        problems["default"] = problems_in_metrics(replace(settings, dcgm_url=server.url))
    assert problems == {"named": {("kernel_log_unreadable",): 1}, "default": {}}
    test = {
        "interval": "1m",
        "input_series": [
            {"series": f'warpvane_node_problems{{instance="{name}",kind="{kind}"}}', "values": f"{count}x40"}
            for name, own in problems.items()
            for (kind,), count in own.items()
        ],
        "promql_expr_test": [
            {
                "expr": 'sum by(instance)(ALERTS{alertname="WarpvaneCollectorBlind",alertstate="firing"})',
                "eval_time": "35m",
                "exp_samples": [{"labels": '{instance="named"}', "value": 1}],
            }
        ],
    }
    file = tmp_path / "rules.test.yaml"
    file.write_text(json.dumps({"rule_files": [str(DEPLOYED / "prometheus-rules.yaml")], "tests": [test]}))
    promtool("test", "rules", file)


def test_a_log_that_is_lost_a_kubelet_that_fails_and_anything_under_nvml_are_faults(tmp_path):
    socket = tmp_path / "kubelet.sock"
    kinds = "kernel_log_unreadable", "fabric_log_unreadable", "bindings_unreadable", "exporter_unreachable"

    def explained(own):
        return [own.explain(Problem(kind, "")) for kind in kinds]

    own = limits.Limits(CollectSettings(dcgm_url="http://127.0.0.1:1", kubelet_socket=str(socket)))
    assert (own.update(False), explained(own)) == (("exporter", "no_kernel_log"), [True, True, True, False])
    nvml = limits.Limits(CollectSettings(kubelet_socket=str(socket)))
    assert (nvml.update(False), any(explained(nvml))) == ((), False)
    own.update(True)
    socket.touch()
    assert (own.update(False), any(explained(own))) == (("exporter",), False)
