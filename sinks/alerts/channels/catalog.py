"""The channel for each `type` in the settings."""

from collections.abc import Callable

from sinks.alerts.channels.alertmanager import Alertmanager
from sinks.alerts.channels.base import Channel
from sinks.alerts.channels.pagerduty import PagerDuty
from sinks.alerts.channels.slack import SlackWebhook
from sinks.alerts.channels.slack_bot import SlackBot
from sinks.alerts.channels.webhook import Webhook
from sinks.settings import ChannelSettings, ChannelType

CHANNELS: dict[ChannelType, Callable[[ChannelSettings], Channel]] = {
    "slack": SlackWebhook,
    "slack_bot": SlackBot,
    "webhook": Webhook,
    "alertmanager": Alertmanager,
    "pagerduty": PagerDuty,
}
