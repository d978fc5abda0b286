"""The collectors' settings."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from schemas.kafka import check_cluster_name
from schemas.text import check_http_url

Seconds = Annotated[float, Meta(ge=0.01, le=3600)]


class CollectSettings(Struct, frozen=True):
    cluster: str = "default"
    node: str = ""
    interval_s: Seconds = 10.0
    # The length of the worker's windows, to send all of one's samples together; 0 sends each at once.
    batch_s: Literal[0, 10, 15, 20, 30, 60] = 0
    dcgm_url: str = ""
    kernel_log: str = "/dev/kmsg"
    kubelet_socket: str = "/var/lib/kubelet/pod-resources/kubelet.sock"
    # Where a container has the host's /proc and /sys mounted.
    proc_dir: str = "/proc"
    sys_dir: str = "/sys"
    state_dir: str = ""
    spool_mib: Annotated[int, Meta(ge=1, le=65_536)] = 256
    # How long one GPU may take to answer before it counts as hung.
    watchdog_s: Seconds = 5.0
    release_s: Seconds = 600.0
    service_account_dir: str = "/var/run/secrets/kubernetes.io/serviceaccount"
    pool: str = ""

    def __post_init__(self) -> None:
        check_cluster_name(self.cluster)
        check_http_url("dcgm_url", self.dcgm_url)
        if self.kernel_log == "/proc/kmsg":
            raise ValueError("reading /proc/kmsg would take its lines from syslog; use /dev/kmsg")


class KubernetesSettings(Struct, frozen=True):
    kubeconfig: str = ""
    context: str = ""
    team_label: str = "team"
    class_label: str = "warpvane/class"
    # How soon a newly installed Volcano or Kueue is noticed.
    discover_every_s: Seconds = 300.0
    user_label: str = "user"
    cost_centre_label: str = "cost-centre"
    # It wins over the clouds' own labels.
    pool_label: str = "warpvane/pool"
