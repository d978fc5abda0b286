"""`/metrics`: the fleet's use, for Prometheus."""

from prometheus_client import CollectorRegistry, Gauge, generate_latest

from warpvane.views.fleet import FleetView

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


def render(view: FleetView) -> bytes:
    registry = CollectorRegistry()
    gpus = Gauge("warpvane_pool_gpus", "Physical GPUs.", ["cluster", "pool", "project"], registry=registry)
    for card, *_ in view.pools:
        gpus.labels(card.cluster, card.name, card.project).set(card.gpus)
    return generate_latest(registry)
