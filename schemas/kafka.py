"""How to reach Kafka and what its topics are called. Collectors, workers and sinks share this."""

import re
from typing import Annotated, Any

from msgspec import Meta, Struct

from schemas.errors import UserError

# No dots or underscores: Kafka treats topic names that differ only in those as one.
_CLUSTER = "[a-z0-9][a-z0-9-]{0,62}"

_SERVER = re.compile(r"(?:[\w-]{1,63}(?:\.[\w-]{1,63})*\.?|\[[0-9a-fA-F:]+\])(?::([0-9]{1,5}))?")

TopicName = Annotated[str, Meta(pattern=r"^[A-Za-z0-9._-]{1,180}$")]


class KafkaSettings(Struct, frozen=True):
    bootstrap_servers: str = "127.0.0.1:9092"
    telemetry_prefix: TopicName = "warpvane.telemetry."
    anomaly_topic: TopicName = "warpvane.anomalies"
    request_timeout_s: Annotated[int, Meta(ge=1, le=600)] = 15

    def __post_init__(self) -> None:
        for server in self.bootstrap_servers.split(","):
            match = _SERVER.fullmatch(server.strip())
            if not match or not 0 < int(match[1] or 1) < 65_536:
                raise ValueError("bootstrap_servers must be HOST:PORT, with commas between several")

    def client_options(self) -> dict[str, Any]:
        return {
            "bootstrap_servers": [server.strip() for server in self.bootstrap_servers.split(",")],
            "client_id": "warpvane",
            "request_timeout_ms": self.request_timeout_s * 1000,
        }

    def telemetry_topic(self, cluster: str) -> str:
        return self.telemetry_prefix + check_cluster_name(cluster)

    @property
    def telemetry_pattern(self) -> str:
        return f"^{re.escape(self.telemetry_prefix)}{_CLUSTER}$"

    def is_telemetry(self, topic: str) -> bool:
        return re.match(self.telemetry_pattern, topic) is not None

    def failure(self, error: Exception) -> UserError:
        return UserError(f"Kafka at {self.bootstrap_servers} (kafka.bootstrap_servers) failed: {error}")


def check_cluster_name(cluster: str) -> str:
    if not re.fullmatch(_CLUSTER, cluster):
        raise UserError(f"cluster name {cluster!r} must be 1 to 63 lower-case letters, digits and hyphens")
    return cluster
