"""Decides which checks apply, and runs them side by side under one deadline."""

from collections.abc import Callable, Iterator
from concurrent.futures import wait

from schemas.errors import UserError
from schemas.kafka import KafkaSettings
from schemas.text import listed, one_line
from warpvane.doctor.findings import Finding, failed, skipped
from warpvane.doctor.node import Node
from warpvane.doctor.scope import Part, Scope, Service
from warpvane.doctor.threads import Daemons

Check = Callable[[], Iterator[Finding]]

_IF_SILENT = {
    Part.DRIVER: "see whether `nvidia-smi` returns; if it doesn't, reboot the node",
    Part.KERNEL_LOG: "see whether the disk that holds collect.kernel_log answers",
    Part.KUBELET: "see whether kubelet is running",
    Part.SLURM: "see whether `scontrol ping` finds the controller",
}
_UNREACHED = "check its address, and any firewall or NetworkPolicy on the way"


def examine(scope: Scope) -> dict[Part, list[Finding]]:
    node = Node(scope)
    checks = {part: _checks(part, scope, node) for part in Part if part in (scope.parts or Part)}
    found: dict[Part, list[Finding]] = {part: [] for part in checks}
    running = {part: Daemons().submit(_run, part, own, found[part]) for part, own in checks.items()}
    done, _ = wait(running.values(), scope.deadline_s)
    node.let_go()
    return {part: _settled(part, scope, list(found[part]), running[part] in done) for part in checks}


def _run(part: Part, checks: list[Check], found: list[Finding]) -> None:
    try:
        for check in checks:
            for finding in check():
                found.append(finding)
    except UserError as error:
        found.append(failed(part, str(error), f"correct the settings of {part}"))
    except Exception as error:
        # The other parts' verdicts still count. The error's text might hold a secret.
        detail = f"the check ended with {type(error).__name__}"
        found.append(failed(part, detail, "see that the settings name the right kind of server"))


def _settled(part: Part, scope: Scope, found: list[Finding], is_done: bool) -> list[Finding]:
    if not is_done:
        fix = f"{_IF_SILENT.get(part, _UNREACHED)}; if it is only slow, raise --timeout"
        found.append(failed("deadline", f"no answer within {scope.deadline_s:g} s", fix))
    if scope.needs(part) and all(each.status == "skipped" for each in found):
        found = [each._replace(status="failed") for each in found]
    return [
        each._replace(check=one_line(each.check), detail=one_line(each.detail), fix=one_line(each.fix))
        for each in found
    ]


def _skip(part: Part, why: str, fix: str = "") -> list[Check]:
    return [lambda: iter([skipped(part, why, fix)])]


def _checks(part: Part, scope: Scope, node: Node) -> list[Check]:
    """Only what applies is imported, since doctor may run within a collector's memory limit."""
    if scope.leaves_to_prometheus(part):
        return _skip(part, "the GPUs are read from Prometheus")
    if not scope.uses(part):
        return _skip(part, f"not used by {listed(sorted(scope.services), len(Service))}")
    match part:
        case Part.DRIVER:
            return [node.check_driver]
        case Part.KERNEL_LOG:
            return [node.check_kernel_log]
        case Part.KUBELET:
            return [node.check_kubelet]
        case Part.PROMETHEUS:
            return _prometheus(scope)
        case Part.KUBERNETES:
            return _kubernetes(scope, node)
        case Part.SLURM:
            return _slurm(scope)
        case Part.KAFKA:
            return _kafka(scope)
        case Part.DATABASE:
            return _database(scope)
        case Part.CHANNELS:
            return _channels(scope)


def _prometheus(scope: Scope) -> list[Check]:
    prometheus = scope.settings.prometheus
    if not prometheus.url:
        return _skip(Part.PROMETHEUS, "no Prometheus is set", "pass --prometheus URL")
    for name in ("token_file", "password_file", "ca_file"):
        if scope.is_anothers_secret(Part.PROMETHEUS, getattr(prometheus, name)):
            return _skip(Part.PROMETHEUS, f"prometheus.{name} is not mounted in this container")
    from warpvane.doctor.prometheus import check_prometheus

    return [lambda: check_prometheus(scope)]


def _kubernetes(scope: Scope, node: Node) -> list[Check]:
    settings, services = scope.settings, scope.services
    if services:
        acts = Service.SERVE in services and settings.actions.enabled
        has_accounts = acts or scope.has_own_account
        checks: list[Check] = [node.check_operator] * scope.is_for_a_node
        if not (checks or has_accounts):
            if Service.SERVE not in services:
                return _skip(Part.KUBERNETES, "there is no account for the Kubernetes watcher")
            return _skip(Part.KUBERNETES, "actions are off", "set actions.enabled")
    elif scope.in_pod and settings.collect.node and not scope.has_kubeconfig:
        return [node.check_operator]
    else:
        has_accounts = (
            scope.has_pods_token
            or scope.has_kubeconfig
            or settings.actions.enabled
            or scope.needs(Part.KUBERNETES)
        )
        checks = []
        if not has_accounts and scope.in_pod:
            return _skip(Part.KUBERNETES, "this pod has no service account's token")
        if not has_accounts:
            why = "this is no pod; `warpvane doctor kubernetes` tries your kubeconfig"
            return _skip(Part.KUBERNETES, why)
    if has_accounts:
        from warpvane.doctor.kubernetes import check_accounts

        checks.append(lambda: check_accounts(scope, node.check_operator))
    return checks


def _slurm(scope: Scope) -> list[Check]:
    if not (scope.settings.slurm.enabled or scope.needs(Part.SLURM)):
        return _skip(Part.SLURM, "slurm.enabled is off; `warpvane doctor slurm` asks the controller")
    from warpvane.doctor.slurm import check_slurm, check_slurm_repair

    return [
        check_slurm,
        *[lambda: check_slurm_repair(scope.settings.repair)] * (Service.REPAIR in scope.services),
    ]


def _kafka(scope: Scope) -> list[Check]:
    kafka = scope.settings.kafka
    if not scope.needs(Part.KAFKA):
        if scope.services:
            return _skip(Part.KAFKA, "notify.publish_anomalies is off")
        if kafka == KafkaSettings() and not scope.names_kafka:
            why = f"no broker is set; `warpvane doctor kafka` tries {kafka.bootstrap_servers}"
            return _skip(Part.KAFKA, why)
        for name in ("password_file", "token_file", "key_file"):
            if scope.is_anothers_secret(Part.KAFKA, getattr(kafka, name)):
                return _skip(Part.KAFKA, f"kafka.{name} is not mounted in this container")
    from warpvane.doctor.kafka import check_kafka

    return [lambda: check_kafka(scope)]


def _database(scope: Scope) -> list[Check]:
    if not scope.settings.database.url:
        return _skip(Part.DATABASE, "no database is set", "pass --database URL or set WARPVANE_DATABASE_URL")
    from warpvane.doctor.database import check_database

    return [lambda: check_database(scope)]


def _channels(scope: Scope) -> list[Check]:
    notify = scope.settings.notify
    if not (notify.channels or notify.webhook_url or notify.slack_webhook_url or notify.heartbeat_url):
        fix = "pass --slack or --webhook, or declare [[notify.channels]] in the settings file"
        return _skip(Part.CHANNELS, "no channel is set", fix)
    from warpvane.doctor.channels import check_channels

    return [lambda: check_channels(scope)]
