"""How to reach Kafka and what its topics are called. Collectors, workers and sinks share this."""

import re
from typing import Annotated, Literal

from msgspec import Meta, Struct

from schemas.clock import DAY_MS, KeptDays
from schemas.errors import UserError

# No dots or underscores: Kafka treats topic names that differ only in those as one.
_CLUSTER = "[a-z0-9][a-z0-9-]{0,62}"

_SERVER = re.compile(r"(?:[\w-]{1,63}(?:\.[\w-]{1,63})*\.?|\[[0-9a-fA-F:]+\])(?::([0-9]{1,5}))?")

TopicName = Annotated[str, Meta(pattern=r"^[A-Za-z0-9._-]{1,180}$")]


class KafkaSettings(Struct, frozen=True):
    bootstrap_servers: str = "127.0.0.1:9092"
    """Brokers, separated by commas."""
    telemetry_prefix: TopicName = "warpvane.telemetry."
    """What stands before a cluster's name in its topic."""
    anomaly_topic: TopicName = "warpvane.anomalies"
    """Created with one partition unless it exists."""
    team_totals_topic: TopicName = "warpvane.team-totals"
    """Where `team-totals` publishes. It also names that job's consumer group and its two working topics."""
    request_timeout_s: Annotated[int, Meta(ge=1, le=600)] = 15
    """The deadline of one request."""
    tls: bool = False
    """Whether to connect with TLS."""
    ca_file: str = ""
    """The broker's authority, as PEM. With none, the system's are trusted."""
    cert_file: str = ""
    """Our certificate, for mutual TLS."""
    key_file: str = ""
    """Its key, unless that is in the same file."""
    sasl_mechanism: Literal["", "PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER"] = ""
    """`PLAIN`, `SCRAM-SHA-256`, `SCRAM-SHA-512` or `OAUTHBEARER`."""
    username: str = ""
    """For PLAIN and SCRAM."""
    # Secrets come only from files, so that they show in no environment or process list.
    password_file: str = ""
    """A file that holds the password."""
    token_file: str = ""
    """A file that holds the OAuth token; read again for each connection."""
    telemetry_retention_days: KeptDays = 7
    """How long a live cluster's topic [keeps records](operations.md#retention); 0 is for ever."""
    anomaly_retention_days: KeptDays = 30
    """The same for the anomaly topic."""

    def __post_init__(self) -> None:
        if not self.tls and (self.ca_file or self.cert_file or self.key_file):
            raise ValueError("ca_file, cert_file and key_file need tls = true")
        if self.sasl_mechanism == "OAUTHBEARER" and not self.token_file:
            raise ValueError("OAUTHBEARER needs token_file")
        if self.sasl_mechanism not in ("", "OAUTHBEARER") and not (self.username and self.password_file):
            raise ValueError(f"{self.sasl_mechanism} needs username and password_file")
        if not self.sasl_mechanism and (self.username or self.password_file or self.token_file):
            raise ValueError("username, password_file and token_file need sasl_mechanism")
        if self.key_file and not self.cert_file:
            raise ValueError("key_file needs cert_file")
        for name in ("anomaly_topic", "team_totals_topic"):
            if self.is_telemetry(getattr(self, name)):
                raise ValueError(f"{name} would be read as a cluster; it can't start with telemetry_prefix")
        if self.team_totals_topic == self.anomaly_topic:
            raise ValueError("team_totals_topic and anomaly_topic must differ")
        for server in self.bootstrap_servers.split(","):
            match = _SERVER.fullmatch(server.strip())
            if not match or not 0 < int(match[1] or 1) < 65_536:
                raise ValueError("bootstrap_servers must be HOST:PORT, with commas between several")

    def telemetry_topic(self, cluster: str) -> str:
        return self.telemetry_prefix + check_cluster_name(cluster)

    @property
    def telemetry_pattern(self) -> str:
        return f"^{re.escape(self.telemetry_prefix)}{_CLUSTER}$"

    @property
    def team_shares_topic(self) -> str:
        return f"{self.team_totals_topic}.shares"

    def is_telemetry(self, topic: str) -> bool:
        return re.match(self.telemetry_pattern, topic) is not None


def retention(days: int) -> dict[str, str]:
    """As a topic's setting."""
    return {"retention.ms": str(days * DAY_MS or -1)}


def telemetry_config(timestamp_type: Literal["LogAppendTime", "CreateTime"], days: int) -> dict[str, str]:
    """A broker may compact new topics by default, and such a topic refuses telemetry, which has no keys."""
    return {"message.timestamp.type": timestamp_type, "cleanup.policy": "delete"} | retention(days)


def alter_command(topic: str, setting: str) -> str:
    """The tool takes the address and login that its user knows, which need not be ours."""
    return f"`kafka-configs.sh --bootstrap-server HOST:PORT --alter --topic {topic} --add-config {setting}`"


def check_cluster_name(cluster: str) -> str:
    if not re.fullmatch(_CLUSTER, cluster):
        raise UserError(f"cluster name {cluster!r} must be 1 to 63 lower-case letters, digits and hyphens")
    return cluster
