"""The channel for each `type` in the settings."""

from collections.abc import Callable

from sinks.channels.alertmanager import Alertmanager
from sinks.channels.base import Channel
from sinks.channels.pagerduty import PagerDuty
from sinks.channels.slack import SlackWebhook
from sinks.channels.slack_bot import SlackBot
from sinks.channels.webhook import Webhook
from sinks.settings import ChannelSettings, ChannelType

CHANNELS: dict[ChannelType, Callable[[ChannelSettings], Channel]] = {
    "slack": SlackWebhook,
    "slack_bot": SlackBot,
    "webhook": Webhook,
    "alertmanager": Alertmanager,
    "pagerduty": PagerDuty,
}
