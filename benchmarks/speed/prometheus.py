"""Real Prometheus, scraping some of the fleet's nodes as dcgm-exporter pages."""

import json
import shutil
import subprocess
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import httpx

from benchmarks.speed.fleet import FIELDS, INTERVAL_S
from benchmarks.speed.loopback import serve
from benchmarks.speed.requests import Request
from benchmarks.speed.services import Services
from schemas.events import Bindings, Inventory, Record, Samples, Xid
from tests.support.services import free_ports

# To the exporter's units.
_SCALES = {"sm_activity_pct": 0.01, "pcie_tx_mib_s": 2**20, "pcie_rx_mib_s": 2**20}
_XID_FIELD = "DCGM_FI_DEV_XID_ERRORS"


class _Page:
    def __init__(self, inventory: Inventory) -> None:
        self.inventory = inventory
        self.bindings = Bindings(inventory.node, ())
        self.samples: Samples | None = None
        self.xids: dict[str | None, int] = {}

    def render(self) -> str:
        if (samples := self.samples) is None:
            return ""
        owners = {
            gpu: f',container="main",namespace="{each.namespace}",pod="{each.pod}"'
            f',hpc_job="{each.pod.rpartition("-")[0]}"'
            for each in self.bindings.bindings
            for gpu in each.gpus
        }
        labels = {
            gpu.id: f'{{gpu="{gpu.index}",UUID="{gpu.uuid}",pci_bus_id="{gpu.pci}.0"'
            f',device="nvidia{gpu.index}",modelName="{gpu.model}"'
            f',Hostname="{samples.node}"{owners.get(gpu.id, "")}}}'
            for gpu in self.inventory.gpus
        }
        lines = [f"# TYPE {_XID_FIELD} gauge"]
        lines += [f"{_XID_FIELD}{labels[gpu]} {self.xids.get(gpu, 0)}" for gpu in samples.gpus]
        for column, metric in enumerate(samples.metrics):
            field, scale = FIELDS[metric], _SCALES.get(metric, 1)
            values = zip(samples.gpus, samples.values[column :: len(samples.metrics)], strict=True)
            lines.append(f"# TYPE {field} gauge")
            lines += [f"{field}{labels[gpu]} {value * scale}" for gpu, value in values if value is not None]
        return "\n".join(lines) + "\n"


class Exporters:
    def __init__(self, history: Iterable[Request], gpus: int) -> None:
        """Takes the first nodes that have the usual metrics, up to that many GPUs."""
        self._pages: dict[int, _Page] = {}
        self.gpus = 0
        for request in history:
            if request.sender not in self._pages and self.gpus < gpus:
                events = {type(each.message.event): each.message.event for each in request.decoded()}
                inventory, samples = events.get(Inventory), events.get(Samples)
                usual = isinstance(samples, Samples) and samples.metrics == tuple(FIELDS)
                if usual and isinstance(inventory, Inventory):
                    self._pages[request.sender] = _Page(inventory)
                    self.gpus += len(inventory.gpus)
            self.note(request)

    def note(self, request: Request) -> None:
        if page := self._pages.get(request.sender):
            for record in request.decoded():
                _update(page, record)

    @contextmanager
    def scraped(self, services: Services) -> Iterator[tuple[subprocess.Popen[bytes], str]]:
        """Gives Prometheus and its address."""
        if not (program := shutil.which("prometheus")):
            raise SystemExit("this needs Prometheus (Debian: apt install prometheus), or --prometheus-gpus 0")
        with serve(lambda path, _: self._pages[int(path[1:])].render()) as address:
            targets = [
                {"targets": [address], "labels": {"__metrics_path__": f"/{sender}", "instance": str(sender)}}
                for sender in self._pages
            ]
            config = {
                "global": {"scrape_interval": f"{INTERVAL_S}s"},
                "rule_files": [str(Path(__file__).with_name("careful_rules.yml"))],
                "scrape_configs": [{"job_name": "dcgm", "static_configs": targets}],
            }
            (services.folder / "prometheus.yml").write_text(json.dumps(config))
            own = f"127.0.0.1:{free_ports(1)[0]}"
            with services.start(
                program,
                f"--config.file={services.folder / 'prometheus.yml'}",
                f"--storage.tsdb.path={services.folder / 'prometheus'}",
                f"--web.listen-address={own}",
            ) as process:
                yield process, own


def _update(page: _Page, record: Record) -> None:
    match event := record.message.event:
        case Samples():
            page.samples = event
        case Bindings():
            page.bindings = event
        case Inventory():
            page.inventory = event
        case Xid():
            page.xids[event.uuid] = event.code


def samples_scraped(address: str) -> float:
    """GPU samples so far, by its own count. Raises unless the rules are being evaluated."""
    totals: dict[str, float] = {}
    for line in httpx.get(f"http://{address}/metrics", trust_env=False, timeout=60).text.splitlines():
        if line.startswith("prometheus_"):
            name = line.partition(" ")[0].partition("{")[0]
            totals[name] = totals.get(name, 0) + float(line.rpartition(" ")[2])
    if totals["prometheus_rule_evaluation_failures_total"] or not totals["prometheus_rule_group_rules"]:
        raise RuntimeError("Prometheus can't evaluate the rules")
    # Its own series, such as `up` and `ALERTS`, count in its favour.
    return totals["prometheus_tsdb_head_samples_appended_total"] / (len(FIELDS) + 1)
