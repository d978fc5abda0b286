"""The sinks' settings, apart from the sinks so that reading them loads no driver."""

import difflib
import re
from collections import Counter
from typing import Annotated, Literal

from msgspec import Meta, Struct

from schemas.clock import find_zone
from schemas.matching import Names, as_tuple
from schemas.text import check_http_url, listed
from sinks.incidents.matching import Matcher

# Stands for the copy that ships with Warpvane, whose address depends on what is running.
DETECTORS_PAGE = "docs/detectors.md"
OWNER, PLATFORM, TOPIC = "owner", "platform", "anomaly-topic"

ChannelType = Literal["slack", "slack_bot", "webhook", "alertmanager", "pagerduty"]
GroupField = Literal["cluster", "kind", "namespace", "node", "pool", "team", "user", "workload"]
_WEEK_S = 604_800
Period = Annotated[int, Meta(ge=1, le=_WEEK_S)]
PeriodOrNever = Annotated[int, Meta(ge=0, le=_WEEK_S)]

WEEKDAYS = ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun")
_CLOCK = "([01]?[0-9]|2[0-3]):[0-5][0-9]"
_DOMAIN = r"[A-Za-z0-9-]+(?:\.[A-Za-z0-9-]+)+"
EMAIL = re.compile(rf"[A-Za-z0-9._%+'-]{{1,64}}@({_DOMAIN})")
SLACK_MEMBER = re.compile("[UW][A-Z0-9]{2,20}")
_SECRETS = ("url", "secret", "token", "app_token", "routing_key")
# What each type needs, and what else it may have.
_KEYS: dict[ChannelType, tuple[tuple[str, ...], tuple[str, ...]]] = {
    "slack": (("url",), ()),
    "slack_bot": (("token", "channel"), ("url", "app_token", "operators")),
    "webhook": (("url",), ("secret", "token")),
    "alertmanager": (("url",), ("token",)),
    "pagerduty": (("routing_key",), ("url",)),
}


class DatabaseSettings(Struct, frozen=True):
    url: str = ""
    """`postgresql://...` or `sqlite:///FILE`. With none, queries read `watch`'s file, or else the demo's, if
    it is there."""
    # Turn this off where the services' database role may not change the schema.
    auto_migrate: bool = True
    """Whether `process` and `notify` upgrade the tables when they start."""


class ChannelSettings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    name: Annotated[str, Meta(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,62}(?!\n)$")]
    type: ChannelType
    url: str = ""
    url_file: str = ""
    secret: str = ""
    secret_file: str = ""
    token: str = ""
    token_file: str = ""
    app_token: str = ""
    app_token_file: str = ""
    # The Slack member ids of those who may act on hardware faults, if not everyone in the channel.
    operators: Names = ()
    routing_key: str = ""
    routing_key_file: str = ""
    channel: str = ""
    # Whose workloads' alerts it gets.
    teams: Names = ()
    namespaces: Names = ()
    # With either, a bot writes to a job's user. `users` gives a name's Slack member id or e-mail address.
    email_domains: Names = ()
    users: dict[str, str] = {}
    # False sends every alert singly, however many or late, as a program may want.
    summaries: bool = True
    digest: bool = True
    # How often Alertmanager is sent the open alerts again, which refills one that has restarted.
    resend_s: Annotated[int, Meta(ge=1, le=900)] = 60

    def __post_init__(self) -> None:
        needed, optional = _KEYS[self.type]
        for key in (*_SECRETS, "channel", "operators"):
            given = [name for name in (key, f"{key}_file") if getattr(self, name, "")]
            if len(given) > 1:
                raise ValueError(f"channel {self.name} has both {listed(given)}")
            if given and key not in needed + optional:
                raise ValueError(f"channel {self.name} is of type {self.type}, which takes no {given[0]}")
            if not given and key in needed:
                raise ValueError(f"channel {self.name} needs {key}" + f" or {key}_file" * (key in _SECRETS))
        check_http_url(f"channel {self.name}'s url", self.url)
        if not all(SLACK_MEMBER.fullmatch(each) for each in as_tuple(self.operators)):
            raise ValueError(f"channel {self.name}'s operators must be Slack member ids, such as U024BE7LH")
        if self.writes_to_users and self.type != "slack_bot":
            raise ValueError(
                f"channel {self.name} is of type {self.type}, and only a slack_bot writes to users"
            )
        for domain in as_tuple(self.email_domains):
            if not re.fullmatch(_DOMAIN, domain):
                raise ValueError(
                    f"channel {self.name}'s email_domains must be like example.com, not {domain!r}"
                )
        for user, known_as in self.users.items():
            if not (SLACK_MEMBER.fullmatch(known_as) or EMAIL.fullmatch(known_as)):
                raise ValueError(
                    f"channel {self.name}'s users must give {user!r} an e-mail address "
                    "or a member id such as U012AB3CD"
                )

    @property
    def writes_to_users(self) -> bool:
        return bool(self.email_domains or self.users)

    @property
    def has_owner(self) -> bool:
        return bool(self.teams or self.namespaces)


class Route(Matcher, frozen=True, kw_only=True):
    to: str | tuple[str, ...]
    group_by: GroupField | tuple[GroupField, ...] = ()
    # How long a group's first alert waits for more. The default is 30 with `group_by`, and otherwise 0.
    group_wait_s: Annotated[int, Meta(ge=0, le=3600)] | None = None
    remind_every_s: PeriodOrNever | None = None
    runbook_url: str = ""

    def __post_init__(self) -> None:
        _check_link("runbook_url", self.runbook_url)


class NotifySettings(Struct, frozen=True):
    webhook_url: str = ""
    """A channel named `webhook`, as from `--webhook`."""
    webhook_secret: str = ""
    """The secret that signs its messages."""
    slack_webhook_url: str = ""
    """A channel named `slack`, as from `--slack`."""
    channels: Annotated[tuple[ChannelSettings, ...], Meta(max_length=200)] = ()
    """Up to 200 [channels](alerts.md#channels)."""
    routes: Annotated[tuple[Route, ...], Meta(max_length=1000)] = ()
    """Up to 1,000 [routes](alerts.md#routes)."""
    publish_anomalies: bool = True
    """Whether to publish to the [anomaly topic](topic.md)."""
    shadow: bool = False
    """Whether to run in [shadow mode](alerts.md#shadow-mode)."""
    timeout_s: Annotated[int, Meta(ge=1, le=60)] = 15
    """The deadline of one send."""
    detectors_url: str = DETECTORS_PAGE
    """Where people can open the [detectors page](detectors.md). Alerts and reports link to it, with `#<kind>`
    added. The default stands for [the copy that ships with Warpvane](alerts.md#links)."""
    incident_url: str = ""
    """A link to one incident, with `{id}` where its id goes. With none, its page under `web.url`."""
    remind_warning_every_s: PeriodOrNever = 14_400
    """The time between reminders of an open warning; 0 is never."""
    remind_critical_every_s: PeriodOrNever = 3_600
    """The same for a critical incident."""
    storm_alerts: Annotated[int, Meta(ge=0)] = 10
    """More alerts than this are a storm. With 0 nothing is."""
    storm_within_s: Annotated[int, Meta(ge=1, le=3600)] = 300
    """The time in which they are counted, and between a storm's summaries."""
    stale_after_s: Period = 600
    """How late a message may go out by itself, and how long a channel may fail unreported."""
    summary_wait_s: Annotated[int, Meta(ge=0, le=600)] = 15
    """How long a summary waits for more."""
    digest_at: str = "09:00"
    """When the daily digest goes out; `""` sends none."""
    report_to: Names = ()
    """The channels that get the [weekly report](goodput.md#the-weekly-report)."""
    report_at: str = "Mon 09:00"
    """When it goes out."""
    timezone: str = "UTC"
    """The zone of `digest_at` and `report_at`."""
    quiet_after_s: PeriodOrNever = 420
    """The silence that is `cluster_quiet`; 0 is off. `collect-cluster` alone may say nothing for 300 s."""
    behind_after_s: PeriodOrNever = 300
    """The lag that is `worker_behind`; 0 is off. Keep it well above `worker.commit_every_s`."""
    heartbeat_url: str = ""
    """Pinged while `notify` works."""
    heartbeat_every_s: Period = 60
    """The time between pings."""

    def __post_init__(self) -> None:
        for name in ("webhook_url", "slack_webhook_url", "heartbeat_url"):
            check_http_url(name, getattr(self, name))
        if self.detectors_url != DETECTORS_PAGE and not self.detectors_url.startswith("file:///"):
            check_http_url("detectors_url", self.detectors_url)
        if not re.fullmatch(r"[^\s#<>|]{1,1000}", self.detectors_url):
            raise ValueError("detectors_url must be a page's URL, with no spaces and no # part")
        _check_link("incident_url", self.incident_url)
        if self.incident_url and "{id}" not in self.incident_url:
            raise ValueError("incident_url must have {id} where the incident's id goes")
        if not re.fullmatch(f"({_CLOCK})?", self.digest_at):
            raise ValueError('digest_at must be a time such as "09:00", or "" for no digest')
        if not re.fullmatch(f"({'|'.join(WEEKDAYS)}) {_CLOCK}", self.report_at):
            raise ValueError('report_at must be a day and a time, such as "Mon 09:00"')
        find_zone(self.timezone)

    def all_channels(self) -> list[ChannelSettings]:
        """Raises ValueError. A variable or a flag may add a channel, so the file alone can't be checked."""
        found = list(self.channels)
        if url := self.webhook_url:
            found.append(ChannelSettings(name="webhook", type="webhook", url=url, secret=self.webhook_secret))
        if url := self.slack_webhook_url:
            found.append(ChannelSettings(name="slack", type="slack", url=url))
        names = Counter(channel.name for channel in found)
        for name, count in names.items():
            if name in (OWNER, TOPIC):
                raise ValueError(f"no channel may be named {name}")
            if count > 1:
                raise ValueError(f"two channels are named {name}, counting those of --slack and --webhook")
        known = [*names, OWNER, PLATFORM]
        for number, route in enumerate(self.routes, 1):
            for name in as_tuple(route.to):
                if name not in known:
                    near = difflib.get_close_matches(name, known, 1)
                    hint = f"; did you mean {near[0]}?" if near else ""
                    # Not quoted, in case a URL or a token was put there.
                    raise ValueError(f"route {number} goes to something that is no channel's name{hint}")
        readers = [each.name for each in found if each.type not in ("alertmanager", "pagerduty")]
        if not set(as_tuple(self.report_to)) <= set(readers):
            those = f"those are {listed(readers, 8)}" if readers else "there is none"
            raise ValueError(f"report_to must name Slack or webhook channels; {those}")
        return found


def _check_link(name: str, url: str) -> None:
    check_http_url(name, url)
    if not re.fullmatch(r"[^\s<>|]{0,1000}", url):
        raise ValueError(f"{name} must be a URL of up to 1,000 characters, with no spaces")
