"""The collectors' settings."""

import re
from typing import Annotated, Literal

from msgspec import Meta, Struct

from schemas.kafka import check_cluster_name
from schemas.text import check_http_url

Seconds = Annotated[float, Meta(ge=0.01, le=3600)]

# Clocks, and what client libraries and cAdvisor count of any process.
_RISES_BY_ITSELF = re.compile(r"uptime|cpu_(\w+_)?seconds|^(python_gc|go_gc|go_memstats|promhttp)_")
USER_LABEL = "user"


class CollectSettings(Struct, frozen=True):
    cluster: str = "default"
    """The cluster's name, and so its topic."""
    node: str = ""
    """The node's name, which in Kubernetes must be the Node's. With none, the host name."""
    interval_s: Seconds = 10.0
    """The time between samples."""
    batch_s: Literal[0, 10, 15, 20, 30, 60] = 30
    """Samples go to Kafka [packed](collectors.md#what-goes-to-kafka), once in this time. With 0, each goes at
    once as JSON. Faults never wait."""
    dcgm_url: str = ""
    """A dcgm-exporter, or AMD's device-metrics-exporter, to read instead of NVML."""
    kernel_log: str = "/dev/kmsg"
    """That device, or a log file to follow."""
    fabric_manager_logs: str = "/var/log/fabricmanager.log"
    """Files with commas between. Those that exist are followed, on a node with NVSwitches."""
    kubelet_socket: str = "/var/lib/kubelet/pod-resources/kubelet.sock"
    """Used if it exists."""
    proc_dir: str = "/proc"
    """Where the host's `/proc` is mounted."""
    sys_dir: str = "/sys"
    """Where the host's `/sys` is mounted."""
    state_dir: str = ""
    """The spool's folder. With none, `$XDG_STATE_HOME/warpvane`, else `/var/lib/warpvane` for root and
    `~/.local/state/warpvane` for others."""
    spool_mib: Annotated[int, Meta(ge=1, le=65_536)] = 256
    """The most that waits for the broker."""
    watchdog_s: Seconds = 5.0
    """How long a GPU or the exporter may take to answer."""
    release_s: Seconds = 600.0
    """How long SIGUSR1 lets go of the driver."""
    service_account_dir: str = "/var/run/secrets/kubernetes.io/serviceaccount"
    """The pod's Kubernetes credentials, for both collectors."""
    pool: str = ""
    """The node's [pool](cost.md#who-pays), on plain servers and Slurm. It wins over Kubernetes's labels."""

    def __post_init__(self) -> None:
        check_cluster_name(self.cluster)
        check_http_url("dcgm_url", self.dcgm_url)
        if self.kernel_log == "/proc/kmsg":
            raise ValueError("reading /proc/kmsg would take its lines from syslog; use /dev/kmsg")


class KubernetesSettings(Struct, frozen=True):
    kubeconfig: str = ""
    """With none, the pod's service account, else `$KUBECONFIG` or `~/.kube/config`."""
    context: str = ""
    """With none, the current one."""
    team_label: str = "team"
    """The label that names a workload's team."""
    class_label: str = "warpvane/class"
    """The label that names a workload's class."""
    discover_every_s: Seconds = 300.0
    """How soon a new Volcano or Kueue is noticed."""
    user_label: str = USER_LABEL
    """The label or annotation that names its user."""
    cost_centre_label: str = "cost-centre"
    """The label that names its cost centre."""
    pool_label: str = "warpvane/pool"
    """The label that names a node's pool. It wins over the clouds' own."""


class SlurmSettings(Struct, frozen=True):
    enabled: bool = False
    """Whether `collect-cluster` reads Slurm instead of Kubernetes, as with `--slurm`."""
    # Slurm forgets a job five minutes after its end.
    interval_s: Annotated[float, Meta(ge=0.01, le=60)] = 30.0
    """The time between two readings of the controller."""


class PrometheusSettings(Struct, frozen=True):
    url: str = ""
    """A Prometheus that `watch` reads the whole fleet from. `collect` needs the flag `--prometheus`."""
    match: tuple[str, ...] = ()
    """Only these series, as in `env=prod`."""
    cluster_label: str = "cluster"
    """The label that names a series's cluster. A series without it is in `collect.cluster`."""
    history_days: Annotated[int, Meta(ge=0, le=35)] = 7
    """How much of the past `watch` reads at its first start."""
    progress_counters: Annotated[tuple[str, ...], Meta(max_length=50)] = ()
    """Metrics that rise while a job [makes progress](progress.md#your-own-counters)."""
    token_file: str = ""
    """Holds a bearer token."""
    user: str = ""
    """For basic auth."""
    password_file: str = ""
    """Holds that user's password."""
    tenant: str = ""
    """Sent as X-Scope-OrgID, for Mimir or Cortex."""
    ca_file: str = ""
    """The CA of Prometheus's certificate."""

    def __post_init__(self) -> None:
        for name in self.progress_counters:
            if not re.fullmatch("[A-Za-z_:][A-Za-z0-9_:]*", name):
                raise ValueError(
                    f"progress_counters takes the names of metrics, with no labels, not {name!r}"
                )
            if _RISES_BY_ITSELF.search(name):
                raise ValueError(
                    f"{name} rises in a hung job too, so in progress_counters it would hide hangs"
                )
