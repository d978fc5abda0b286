"""How long rows are kept. A topic's retention is under `[kafka]`, since collectors create topics too."""

from typing import Annotated

from msgspec import Meta, Struct

from schemas.clock import KeptDays


class RetentionSettings(Struct, frozen=True):
    every_s: Annotated[int, Meta(ge=0, le=7 * 86_400)] = 3_600
    # Seven years, for which accounts must be kept in many countries.
    ledger_days: KeptDays = 2_557
    incidents_days: KeptDays = 730
    # As long as a card's warranty may run.
    gpu_history_days: KeptDays = 1_826
    deliveries_days: KeptDays = 90
    silences_days: KeptDays = 365
    dead_letters_days: KeptDays = 30
    removed_channel_days: KeptDays = 30
    gone_cluster_days: KeptDays = 90
    align_topics: bool = True
    # They are small, and they are the books.
    closed_months_days: KeptDays = 0
    reclaim_days: KeptDays = 730
    actions_days: KeptDays = 730
    # Five weeks, as long as a baseline lasts.
    metric_history_days: KeptDays = 35
