"""The settings that collectors read too. Those of detection come with the detectors, and so with numpy."""

import msgspec
from msgspec import Struct

from collectors.settings import CollectSettings, KubernetesSettings, PrometheusSettings, SlurmSettings
from schemas.kafka import KafkaSettings
from sinks.database.retention.settings import RetentionSettings
from sinks.ledger.billing import BillingSettings
from sinks.ledger.prices import Prices, PriceSettings
from sinks.settings import DatabaseSettings, NotifySettings
from stream_jobs.settings import WorkerSettings
from warpvane.control.actions.settings import ActionSettings
from warpvane.control.extender.settings import ExtenderSettings
from warpvane.control.reclaim.settings import ReclaimSettings
from warpvane.control.repair.settings import RepairSettings
from warpvane.services.monitoring.probe import ServiceSettings
from warpvane.web.settings import WebSettings


class CommonSettings(Struct, frozen=True):
    database: DatabaseSettings = DatabaseSettings()
    kafka: KafkaSettings = KafkaSettings()
    collect: CollectSettings = CollectSettings()
    kubernetes: KubernetesSettings = KubernetesSettings()
    slurm: SlurmSettings = SlurmSettings()
    prometheus: PrometheusSettings = PrometheusSettings()
    service: ServiceSettings = ServiceSettings()
    worker: WorkerSettings = WorkerSettings()
    notify: NotifySettings = NotifySettings()
    retention: RetentionSettings = RetentionSettings()
    prices: PriceSettings = msgspec.field(default_factory=PriceSettings)
    billing: BillingSettings = BillingSettings()
    reclaim: ReclaimSettings = ReclaimSettings()
    repair: RepairSettings = RepairSettings()
    extender: ExtenderSettings = ExtenderSettings()
    actions: ActionSettings = ActionSettings()
    web: WebSettings = WebSettings()

    def price_list(self) -> Prices:
        return Prices(self.prices, self.billing)
