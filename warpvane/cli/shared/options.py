"""The options and helpers that several commands share."""

import getpass
import logging
import os
import re
import sys
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime, timedelta, tzinfo
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypedDict, Unpack

import msgspec
import typer

from schemas.errors import UserError
from schemas.incidents import encode_json
from schemas.text import MAX_NOTE_CHARS, clean_name, one_line, printable
from sinks.clock import wall_clock
from sinks.ledger.prices import ANY_MODEL
from warpvane.cli.loading import loading_modules
from warpvane.cli.shared.service import logs_json
from warpvane.settings.common import CommonSettings
from warpvane.settings.layers import KeyPath, load
from warpvane.terminal import escaped_json

if TYPE_CHECKING:
    from warpvane.settings.all import Settings

DEMO_FILE = Path("warpvane-demo.db")
WATCH_FILE = Path("warpvane.db")

ConfigOption = Annotated[
    Path | None,
    typer.Option("--config", metavar="FILE", help="TOML settings file. Default: $WARPVANE_CONFIG."),
]
DatabaseOption = Annotated[
    str | None,
    typer.Option("--database", metavar="URL", help="postgresql://... or sqlite:///FILE (database.url)."),
]
KafkaOption = Annotated[
    str | None,
    typer.Option("--kafka", metavar="HOST:PORT", help="Bootstrap servers (kafka.bootstrap_servers)."),
]
PriceOption = Annotated[
    list[str] | None,
    typer.Option(
        "--price",
        metavar="[MODEL=]PRICE",
        help="Per GPU-hour in prices.currency, for one model or all. Repeatable.",
    ),
]
WebhookOption = Annotated[
    str | None, typer.Option("--webhook", metavar="URL", help="Post alerts here (notify.webhook_url).")
]
SlackOption = Annotated[
    str | None,
    typer.Option("--slack", metavar="URL", help="A Slack incoming webhook (notify.slack_webhook_url)."),
]
ShadowOption = Annotated[
    bool, typer.Option("--shadow", help="Store what would be sent, and send nothing (notify.shadow).")
]
ByOption = Annotated[
    str | None, typer.Option("--by", metavar="NAME", help="Who you are. Default: your login name.")
]
ListenOption = Annotated[
    str | None,
    typer.Option(
        "--listen", metavar="[HOST:]PORT", help="Serve /healthz, /readyz and /metrics (service.listen)."
    ),
]
PortOption = Annotated[
    int | None,
    typer.Option("--port", min=0, max=65_535, help="The dashboard's port; 0 is any free one (web.port)."),
]
KubeconfigOption = Annotated[
    str | None,
    typer.Option(
        "--kubeconfig", metavar="FILE", help="Default: the pod's service account, or else $KUBECONFIG."
    ),
]
SlurmOption = Annotated[
    bool, typer.Option("--slurm", help="Read Slurm instead of Kubernetes (slurm.enabled).")
]
ContextOption = Annotated[
    str | None,
    typer.Option("--context", metavar="NAME", help="The kubeconfig's context. Default: its current one."),
]
ClusterOption = Annotated[str | None, typer.Option(metavar="NAME", help="Only this cluster.")]
DrainOption = Annotated[
    bool, typer.Option("--drain", help="Exit once everything that is waiting has been handled.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
SinceOption = Annotated[
    str | None, typer.Option(metavar="TIME", help="From this time (UTC) or age, as in 2026-04-22 or 24h.")
]
UntilOption = Annotated[str | None, typer.Option(metavar="TIME", help="Before this time or age.")]

_EPOCH = datetime.fromtimestamp(0, UTC)
_AGE_UNITS = {"m": "minutes", "h": "hours", "d": "days", "w": "weeks"}


class _Flags(TypedDict, total=False):
    database: str | None
    kafka: str | None
    prices: Sequence[str] | None
    webhook: str | None
    slack: str | None
    listen: str | None
    more: Mapping[KeyPath, object]


def common_settings_from(config: Path | None, **given: Unpack[_Flags]) -> CommonSettings:
    """For a command that runs no detector. It passes over the [detection] table."""
    return load(CommonSettings, config, os.environ, _by_setting(given), unread="detection")


def settings_from(config: Path | None, **given: Unpack[_Flags]) -> "Settings":
    # Imported late, since it loads every detector and numpy, which most that share this module do without.
    with loading_modules():
        from warpvane.settings.all import load_settings

    return load_settings(config, os.environ, _by_setting(given))


def _by_setting(given: _Flags) -> dict[KeyPath, object]:
    flags: dict[KeyPath, object] = {
        ("database", "url"): given.get("database"),
        ("kafka", "bootstrap_servers"): given.get("kafka"),
        ("notify", "webhook_url"): given.get("webhook"),
        ("notify", "slack_webhook_url"): given.get("slack"),
        ("service", "listen"): given.get("listen"),
        **given.get("more", {}),
    }
    for price in given.get("prices") or ():
        model, _, usd = price.rpartition("=")
        if not re.fullmatch(r"\$?(\d+\.?\d*|\.\d+)", usd.strip()):
            raise UserError(f"--price {price!r} must be dollars an hour, as in 2.50 or H100=2.50")
        flags["prices", "usd_per_hour", model.strip() or ANY_MODEL] = usd.strip().lstrip("$")
        # The file's rates would outrank the flag.
        flags["prices", "rates"] = ()
    return flags


def parse_moment(text: str, flag: str, timezone: tzinfo = UTC) -> datetime:
    """A date, a date and time, or an age such as `24h`."""
    try:
        if age := re.fullmatch(r"(\d+)([mhdw])", text):
            return datetime.now(UTC) - timedelta(**{_AGE_UNITS[age[2]]: int(age[1])})
        moment = datetime.fromisoformat(text)
        return (moment if moment.tzinfo else moment.replace(tzinfo=timezone)).astimezone(UTC)
    except (ValueError, OverflowError):
        raise UserError(
            f"{flag} {text!r} must be like 2026-04-22, 2026-04-22T05:00, 90m, 24h or 7d"
        ) from None


def parse_period(
    since: str | None, until: str | None, zone: tzinfo = UTC
) -> tuple[datetime | None, datetime | None]:
    start = parse_moment(since, "--since", zone) if since else None
    end = parse_moment(until, "--until", zone) if until else None
    if start and end and start >= end:
        raise UserError("--since must be before --until")
    return start, end


def past_period(
    since: str | None, until: str | None, usual: timedelta, zone: tzinfo = UTC
) -> tuple[datetime, datetime]:
    """It ends now at the latest, and without `since` it has the `usual` length."""
    (start, end), now = parse_period(since, until, zone), wall_clock()
    end = min(end or now, now)
    if start and start >= end:
        raise UserError(f"--since {since!r} is in the future")
    if end < _EPOCH + usual:
        raise UserError(f"--until {until!r} is before anything can have been stored")
    return max(start or end - usual, _EPOCH), end


def who(by: str | None) -> str:
    try:
        return clean_name((by or "").strip() or os.environ.get("SUDO_USER") or getpass.getuser())
    except (KeyError, OSError):
        raise UserError("your user has no name here; pass --by NAME") from None


def check_note(flag: str, text: str) -> str:
    if len(text) > MAX_NOTE_CHARS:
        raise UserError(f"{flag} is {len(text):,} characters long, and the limit is {MAX_NOTE_CHARS}")
    return one_line(text)


def warn(message: str) -> None:
    if logs_json():
        logging.getLogger("warpvane").error(message)
    else:
        print(f"warpvane: {printable(message)}", file=sys.stderr)


def print_json(value: object) -> None:
    sys.stdout.buffer.write(escaped_json(msgspec.json.format(encode_json(value))) + b"\n")
    sys.stdout.flush()
