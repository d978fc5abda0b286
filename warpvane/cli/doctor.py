"""`doctor`: checks the set-up, and says how to fix each failure."""

import os
import shutil
import sys
import textwrap
from collections import Counter
from typing import Annotated

import typer
from msgspec.structs import replace

from schemas.errors import UserError
from schemas.text import counted
from warpvane.cli.shared.collectors import Cluster, DcgmUrl, KernelLog, Node, collect_flags
from warpvane.cli.shared.options import (
    WATCH_FILE,
    ConfigOption,
    ContextOption,
    DatabaseOption,
    JsonOption,
    KafkaOption,
    KubeconfigOption,
    SlackOption,
    SlurmOption,
    WebhookOption,
    print_json,
    settings_from,
)
from warpvane.cli.shared.prometheus_options import (
    CaFile,
    LiveUrl,
    Match,
    PasswordFile,
    SourceFlags,
    Tenant,
    TokenFile,
    User,
    check_flags,
)
from warpvane.doctor.checkup import examine
from warpvane.doctor.findings import Finding
from warpvane.doctor.scope import Part, Scope, Service
from warpvane.terminal import unfiltered

_COLOURS = {"ok": "green", "warning": "yellow", "failed": "red", "skipped": "bright_black"}
_MARGIN = " " * len("warning  kernel-log  ")


def doctor(
    parts: Annotated[
        list[Part] | None,
        typer.Argument(metavar="[PART...]", help=f"Only these, which then must pass: {', '.join(Part)}."),
    ] = None,
    services: Annotated[
        list[Service] | None,
        typer.Option(
            "--for", metavar="SERVICE", help=f"Check what this needs: {', '.join(Service)}. Repeatable."
        ),
    ] = None,
    send_test: Annotated[
        bool, typer.Option("--send-test", help="Send each channel a test alert, which may page someone.")
    ] = False,
    timeout: Annotated[
        float, typer.Option(min=1, max=600, metavar="SECONDS", help="Fail what takes longer than this.")
    ] = 40,
    as_json: JsonOption = False,
    cluster: Cluster = None,
    node: Node = None,
    dcgm_url: DcgmUrl = None,
    kernel_log: KernelLog = None,
    prometheus: LiveUrl = None,
    match: Match = None,
    token_file: TokenFile = None,
    user: User = None,
    password_file: PasswordFile = None,
    tenant: Tenant = None,
    ca_file: CaFile = None,
    kubeconfig: KubeconfigOption = None,
    context: ContextOption = None,
    slurm: SlurmOption = False,
    kafka: KafkaOption = None,
    database: DatabaseOption = None,
    webhook: WebhookOption = None,
    slack: SlackOption = None,
    config: ConfigOption = None,
) -> None:
    """Check the set-up, and say how to fix each failure.

    Run it where the service runs, with its user and settings. What doesn't apply there is skipped. It
    changes nothing, and sends nothing without --send-test.

    Exits 0 if nothing failed, 1 if something did, and 2 if the command line or the settings can't be read.

    Example: warpvane doctor  # Whatever applies here
    Example: warpvane doctor --prometheus http://localhost:9090  # Which exporter fields are missing?
    Example: warpvane doctor --for collect --cluster prod --kafka kafka:9092  # A new GPU node
    Example: warpvane doctor kafka database --config warpvane.toml --json  # Two parts, for a script
    Example: warpvane doctor channels --send-test --config warpvane.toml  # Do alerts arrive?
    """
    flags = collect_flags(cluster=cluster, node=node, dcgm_url=dcgm_url, kernel_log=kernel_log) | {
        ("kubernetes", "kubeconfig"): kubeconfig,
        ("kubernetes", "context"): context,
        ("slurm", "enabled"): slurm or None,
    }
    source = SourceFlags(match, token_file, user, password_file, tenant, ca_file)
    flags |= source.as_settings(prometheus)
    settings = settings_from(config, database=database, kafka=kafka, webhook=webhook, slack=slack, more=flags)
    if Service.COLLECT in (services or ()) and not prometheus:
        # `collect` goes by the flag alone.
        settings = replace(settings, prometheus=replace(settings.prometheus, url=""))
    # A node's parts are checked beside Prometheus only if they are named.
    for_node: dict[str, object] = {} if parts else {"dcgm_url": dcgm_url, "kernel_log": kernel_log}
    check_flags(settings.prometheus.url, source._asdict(), for_node)
    if not settings.database.url and services == [Service.WATCH]:
        settings = replace(settings, database=replace(settings.database, url=f"sqlite:///{WATCH_FILE}"))
    if not timeout >= 1:
        raise UserError("--timeout must be a number of seconds")
    asked = frozenset([*parts, *[Part.CHANNELS] * send_test] if parts else ())
    names_kafka = bool(kafka or os.environ.get("WARPVANE_KAFKA_BOOTSTRAP_SERVERS"))
    scope = Scope(settings, asked, frozenset(services or ()), timeout, send_test, names_kafka)
    for part in Part:
        if scope.needs(part) and not scope.uses(part):
            raise UserError(f"no service that --for names uses {part}; leave out one or the other")
    found = [(part, finding) for part, own in examine(scope).items() for finding in own]
    passed = all(finding.status != "failed" for _, finding in found)
    if as_json:
        print_json({"passed": passed, "checks": [{"part": part, **each._asdict()} for part, each in found]})
    else:
        _print(found)
    if not passed:
        raise typer.Exit(1)


def _wrapped(text: str) -> str:
    """A pipe has no width, and a command that is wrapped can't be pasted."""
    if not sys.stdout.isatty():
        return text
    width = max(shutil.get_terminal_size().columns - len(_MARGIN), 40)
    pieces = text.split("`")
    pieces[1::2] = [piece.replace(" ", "\0") for piece in pieces[1::2]]
    lines = textwrap.wrap("`".join(pieces), width, break_long_words=False, break_on_hyphens=False)
    return f"\n{_MARGIN}".join(lines).replace("\0", " ")


def _print(found: list[tuple[Part, Finding]]) -> None:
    for part, (_, status, detail, fix, items, lines) in found:
        word = status.upper() if status == "failed" else status
        typer.echo(typer.style(f"{word:<7}", _COLOURS[status]), unfiltered(sys.stdout), nl=False)
        typer.echo(f"  {part:<10}  {_wrapped(detail)}")
        for item in items:
            typer.echo(f"{_MARGIN}{_wrapped(f'- {item}')}")
        if status in ("failed", "warning") or lines:
            typer.echo(f"{_MARGIN}{_wrapped(f'Fix: {fix}')}")
        if lines:
            # With no margin, since the exporter takes an indented comment for a field.
            typer.echo("\n".join(["", *lines, ""]))
    counts = Counter(finding.status for _, finding in found)
    if counts["skipped"] == len(found):
        print("\nNothing applies here, so nothing was checked. Pass the service's settings with --config.")
    else:
        warnings = counted(counts["warning"], "warning")
        print(f"\n{counts['failed']} failed, {warnings}, {counts['ok']} ok, {counts['skipped']} skipped.")
