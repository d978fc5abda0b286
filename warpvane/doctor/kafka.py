"""Checks Kafka: the connection, the login's rights, and the topics."""

from collections.abc import Iterator

from aiokafka import AIOKafkaClient
from aiokafka.errors import KafkaError, NodeNotReadyError
from msgspec.structs import replace

from collectors.publishing.kafka import topic_config
from collectors.settings import CollectSettings
from schemas.kafka import KafkaSettings, retention
from schemas.kafka_client import client_options, create_topic, disconnect
from schemas.kafka_errors import KafkaFailedError, KafkaRefusedError
from schemas.kafka_probe import diagnose
from schemas.text import counted, listed
from sinks.database.retention.topics import align_topics
from warpvane.doctor.broker import Operation, Topic, describe_topics, may_join
from warpvane.doctor.findings import Finding, failed, ok, skipped, warning
from warpvane.doctor.scope import Scope, Service
from warpvane.doctor.threads import run_async
from warpvane.doctor.topics import check_topic, is_a_replays, keeps_senders_times

# As for a collector. Finding out why a connection failed takes as long again.
_REQUEST_S = 5
_MOST_TOPICS_SHOWN = 5
_COLLECTORS = {Service.COLLECT, Service.COLLECT_CLUSTER}


def check_kafka(scope: Scope) -> Iterator[Finding]:
    kafka = scope.settings.kafka
    yield from run_async(
        _check(scope, replace(kafka, request_timeout_s=min(kafka.request_timeout_s, _REQUEST_S)))
    )


async def _check(scope: Scope, kafka: KafkaSettings) -> list[Finding]:
    client = None
    try:
        client = AIOKafkaClient(**client_options(kafka))
        await client.bootstrap()
        return await _Visit(scope, kafka, client).findings()
    except (KafkaError, KafkaFailedError, OSError) as error:
        explained = await diagnose(kafka, error)
        detail, _, advice = str(explained).partition("; check ")
        if isinstance(explained, KafkaRefusedError):
            return [failed("login", detail, f"check {advice or 'that setting, and who may read its file'}")]
        fix = f"check {advice or 'kafka.bootstrap_servers'}, and any firewall or NetworkPolicy on the way"
        return [failed("connection", detail, fix)]
    finally:
        if client:
            await disconnect(client.close())


class _Visit:
    def __init__(self, scope: Scope, kafka: KafkaSettings, client: AIOKafkaClient) -> None:
        self._scope, self._kafka, self._client = scope, kafka, client
        self._settings = scope.settings
        self._own = kafka.telemetry_topic(self._settings.collect.cluster)
        self._topics: dict[str, Topic] = {}

    async def findings(self) -> list[Finding]:
        kafka = self._kafka
        cluster = await self._client.fetch_all_metadata()
        login = kafka.sasl_mechanism + f" as {kafka.username}" * bool(kafka.username)
        login = login or ("a client certificate" if kafka.cert_file else "no login")
        how = f"{'TLS' if kafka.tls else 'no TLS'}, {login}"
        brokers = counted(len(cluster.brokers()), "broker")
        found = [ok("connection", f"Kafka at {kafka.bootstrap_servers} answers: {brokers}, {how}")]
        names = {self._own, kafka.anomaly_topic, *filter(kafka.is_telemetry, cluster.topics())}
        try:
            self._topics = await describe_topics(self._client, sorted(names))
        except NotImplementedError:
            return [
                *found,
                skipped("ACLs", "this broker can't say what a login may do; Kafka can from 2.3 on"),
            ]
        return found + await self._rights() + await self._topic_settings()

    async def _rights(self) -> list[Finding]:
        """With no --for, a login is checked for each service of which it has any right."""
        topics, services, group = self._topics, self._scope.services, self._settings.worker.group_id
        own, anomalies = topics[self._own], topics[self._kafka.anomaly_topic]
        clusters = [each for each in topics.values() if each.exists and each is not anomalies]
        joins = await may_join(self._client, group)
        if services:
            collects, processes = bool(services & _COLLECTORS), Service.PROCESS in services
            notifies = Service.NOTIFY in services
        else:
            # Where clusters have names, nobody means to write to the default one.
            is_meant = (
                own.exists or not clusters or self._settings.collect.cluster != CollectSettings().cluster
            )
            collects = is_meant and Operation.Write in own.rights
            processes = joins or any(Operation.Read in each.rights for each in clusters or [own])
            notifies = Operation.Write in anomalies.rights
        found = []
        if collects:
            found.append(await self._writer("collect", own, topic_config(self._kafka)))
        if processes:
            found += await self._worker(clusters, joins)
        if notifies and self._settings.notify.publish_anomalies:
            found.append(
                await self._writer("notify", anomalies, retention(self._kafka.anomaly_retention_days))
            )
        if services:
            return found
        lacks = {
            "collect": (collects or Operation.Write in own.rights, f"Write on {own.name}"),
            "process": (processes, f"Read on {self._kafka.telemetry_prefix}* and on the group {group}"),
            "notify": (notifies, f"Write on {anomalies.name}"),
        }
        others = {name: needs for name, (has, needs) in lacks.items() if not has}
        fix = "; ".join(f"{name} needs {needs}" for name, needs in others.items())
        if len(others) == len(lacks) and Operation.Read not in anomalies.rights:
            fix = f"grant the ACLs of its service, or correct collect.cluster: {fix}"
            return [failed("ACLs", "this login has the ACLs of no service", fix)]
        why = f"this login has no ACLs for {' or '.join(others)}"
        return found + [skipped("ACLs", why, fix)] * bool(others)

    async def _writer(self, service: str, topic: Topic, config: dict[str, str]) -> Finding:
        if Operation.Write not in topic.rights:
            fix = f"grant the ACL Write on topic {topic.name}" + ", or correct collect.cluster" * (
                topic.name == self._own
            )
            return failed(service, f"{service} may not write to {topic.name}", fix)
        if topic.exists:
            return ok(service, f"{service} may write to {topic.name}")
        try:
            await create_topic(self._client, topic.name, config, dry_run=True)
        except KafkaError as error:
            if error.errno is None:
                raise
            settings = " ".join(f"--config {key}={value}" for key, value in config.items())
            command = (
                f"kafka-topics.sh --bootstrap-server HOST:PORT --create --topic {topic.name} --partitions 1"
            )
            return failed(
                service, str(error.args[0]), f"`{command} {settings}`, or grant the ACL Create on it"
            )
        return ok(service, f"{topic.name} doesn't exist yet, and {service} may create and write to it")

    async def _worker(self, clusters: list[Topic], joins: bool) -> list[Finding]:
        prefix, group = self._kafka.telemetry_prefix, self._settings.worker.group_id
        found = []
        if not joins:
            fix = f"grant the ACL Read on group {group}, or correct worker.group_id"
            found.append(failed("process", f"process may not join the group {group}", fix))
        topics = clusters or [self._topics[self._own]]
        if closed := [each.name for each in topics if Operation.Read not in each.rights]:
            which = listed(closed) if clusters else f"topics named {prefix}*"
            fix = f"grant the ACL Read on the topics with the prefix {prefix}"
            found.append(failed("process", f"process may not read {which}", fix))
        if found:
            return found
        which = (
            counted(len(clusters), "cluster topic") if clusters else f"{prefix}*, of which there is none yet"
        )
        aligned = await align_topics(self._kafka, self._settings.retention.align_topics, dry_run=True)
        fix = "grant that ACL, or set retention.align_topics = false"
        return [
            ok("process", f"process may join the group {group}, and read {which}"),
            *(warning("process", each.partition("; grant")[0], fix) for each in aligned.problems),
        ]

    def _is_used(self, topic: Topic) -> bool:
        services = self._scope.services
        if topic.name == self._kafka.anomaly_topic:
            return self._settings.notify.publish_anomalies and (not services or Service.NOTIFY in services)
        return (
            not services
            or Service.PROCESS in services
            or (topic.name == self._own and bool(services & _COLLECTORS))
        )

    async def _is_live(self, topic: Topic) -> bool:
        """A replay and the simulated fleet need their own times, which would be a fault in any other."""
        if topic.name == self._own and (self._scope.services & _COLLECTORS or self._settings.collect.node):
            return True
        if is_a_replays(topic):
            return False
        is_readable = Operation.Read in topic.rights and all(each.leader >= 0 for each in topic.partitions)
        if self._kafka.is_telemetry(topic.name) and keeps_senders_times(topic) and is_readable:
            # Imported late, since a collector, which may not read, has no room for the simulator.
            from warpvane.services.live_fleet import is_played_to

            return not await is_played_to(self._kafka, topic.name)
        return True

    async def _topic_settings(self) -> list[Finding]:
        found: list[Finding] = []
        for topic in (each for each in self._topics.values() if each.exists and self._is_used(each)):
            for leader in {each.leader for each in topic.partitions if each.leader >= 0}:
                if not await self._client.ready(leader):
                    raise NodeNotReadyError(f"broker {leader}, which leads {topic.name}, doesn't answer")
            found += check_topic(self._kafka, topic, await self._is_live(topic))
        # A large fleet has hundreds, and what is wrong with one must not scroll away.
        for status, state in (
            ("ok", "are set up as they should be"),
            ("skipped", "lack the ACL DescribeConfigs"),
        ):
            if len(alike := [each for each in found if each.status == status]) > _MOST_TOPICS_SHOWN:
                summary = alike[0]._replace(check="topics", detail=f"{len(alike)} topics {state}")
                found = [summary, *(each for each in found if each.status != status)]
        return found
