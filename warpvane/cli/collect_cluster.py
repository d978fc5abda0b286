"""`collect-cluster`: the watcher of a Kubernetes or Slurm cluster. It may import no numpy or SQLAlchemy."""

import asyncio
from contextlib import closing
from pathlib import Path

from collectors.cluster.watcher import ClusterWatcher
from collectors.publishing.sender import publish
from collectors.publishing.spool import Spool
from collectors.slurm.watcher import SlurmWatcher
from schemas.errors import UserError
from warpvane.cli.shared.collectors import (
    Cluster,
    Duration,
    Output,
    collect_flags,
    open_destination,
)
from warpvane.cli.shared.options import (
    ConfigOption,
    ContextOption,
    KafkaOption,
    KubeconfigOption,
    ListenOption,
    SlurmOption,
    common_settings_from,
)
from warpvane.cli.shared.service import log_to_stderr, stop_on_signal
from warpvane.services.monitoring.collectors import SpoolProbe
from warpvane.services.monitoring.monitored import monitored

_CLUSTER_SPOOL_BYTES = 1 << 30


def collect_cluster(
    cluster: Cluster = None,
    kafka: KafkaOption = None,
    output: Output = None,
    slurm: SlurmOption = False,
    kubeconfig: KubeconfigOption = None,
    context: ContextOption = None,
    duration: Duration = None,
    listen: ListenOption = None,
    config: ConfigOption = None,
) -> None:
    """Watch Kubernetes or Slurm: owners, waiting work and nodes.

    Example: warpvane collect-cluster --cluster prod --kafka kafka:9092  # One for each cluster
    Example: warpvane collect-cluster --slurm --cluster hpc --kafka kafka:9092  # Where squeue works
    Example: warpvane collect-cluster --output cluster.jsonl --duration 30  # See what it would send
    """

    flags = collect_flags(cluster=cluster) | {
        ("kubernetes", "kubeconfig"): kubeconfig,
        ("kubernetes", "context"): context,
        ("slurm", "enabled"): slurm or None,
    }
    settings = common_settings_from(config, kafka=kafka, listen=listen, more=flags)
    if settings.slurm.enabled and (kubeconfig or context):
        raise UserError("--kubeconfig and --context are for Kubernetes; SLURM_CONF chooses a Slurm cluster")
    log_to_stderr(settings.service.log_format)

    async def work() -> None:
        with closing(Spool(None, _CLUSTER_SPOOL_BYTES, "")) as spool:
            watcher = (
                SlurmWatcher(settings.slurm, spool)
                if settings.slurm.enabled
                else ClusterWatcher(settings.kubernetes, Path(settings.collect.service_account_dir), spool)
            )
            destination, stop = open_destination(settings, output), stop_on_signal(duration)
            async with monitored(settings.service, SpoolProbe(spool, watcher.problem)):
                await publish(spool, destination, watcher.run(stop))

    asyncio.run(work())
