"""How long rows are kept. A topic's retention is under `[kafka]`, since collectors create topics too."""

from typing import Annotated

from msgspec import Meta, Struct

from schemas.clock import KeptDays


class RetentionSettings(Struct, frozen=True):
    every_s: Annotated[int, Meta(ge=0, le=7 * 86_400)] = 3_600
    """How often `process` and `watch` [delete what has expired](operations.md#retention); 0 is never."""
    # Seven years, for which accounts must be kept in many countries.
    ledger_days: KeptDays = 2_557
    """How long the ledger and pool history are kept. The ledger goes by whole months. Here and in the other
    periods, 0 is for ever."""
    incidents_days: KeptDays = 730
    """An ended incident, with its timeline. It stays until its channels have been notified, so nothing is
    deleted where `notify` never runs."""
    # As long as a card's warranty may run.
    gpu_history_days: KeptDays = 1_826
    """A card's past stays, and a node's [past states](nodes.md#history)."""
    deliveries_days: KeptDays = 90
    """The record of what was sent to whom."""
    silences_days: KeptDays = 365
    """An ended silence or lesson."""
    dead_letters_days: KeptDays = 30
    """An undecodable message. A cluster keeps at most 1,000."""
    removed_channel_days: KeptDays = 30
    """Messages that wait for a channel that is no longer in the settings."""
    gone_cluster_days: KeptDays = 90
    """The working state of a cluster that has no topic. While Kafka is away, no cluster counts as gone."""
    align_topics: bool = True
    """Whether to set the retention of topics that already exist."""
    # They are small, and they are the accounting record.
    closed_months_days: KeptDays = 0
    """Closed months and their adjustments. A month that is deleted is open again."""
    reclaim_days: KeptDays = 730
    """The audit logs of `reclaim` and `repair`."""
    actions_days: KeptDays = 730
    """The audit log of the dashboard's actions."""
    # A year, and the month before it to compare with.
    goodput_days: KeptDays = 400
    """Each run's [useful and lost time](goodput.md)."""
    # Five weeks, as long as a baseline lasts.
    metric_history_days: KeptDays = 35
    """The charts of GPUs and workloads."""
    # Half a year shows which nodes keep failing, and a large fleet makes millions of runs a month.
    runs_days: KeptDays = 180
    """An ended [run](goodput.md#why-a-job-died), with its exit and the cause of its failure."""
