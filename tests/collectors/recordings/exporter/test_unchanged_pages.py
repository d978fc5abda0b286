"""Pages that go on as columns give the events that the collector's rules give when they see every page."""

from itertools import pairwise

import pytest

from collectors.recordings.exporter.page_columns import PageColumns
from collectors.recordings.exporter.scrapes import Scrapes
from collectors.recordings.identity import HostIndex
from collectors.recordings.sample_columns import SampleColumns
from schemas.events import Samples
from tests.support.restless import exporter_histories
from tests.support.scenarios import at_minute

_STRETCH_MINUTES = 0, 3.5, 50, 50.5, 51, 117, 300


def _scraped(seed):
    """The events, and how many readings came as columns."""
    items = []
    scrapes = Scrapes(items.append, HostIndex())
    histories, failed_ms = exporter_histories(seed, pace=(120, 30, 300)[seed % 5 % 3])
    for since_ms, until_ms in pairwise(map(at_minute, _STRETCH_MINUTES)):
        own = [
            each._replace(times_ms=each.times_ms[within], values=each.values[within])
            for each in histories
            if (within := (each.times_ms >= since_ms) & (each.times_ms < until_ms)).any()
        ]
        scrapes.add("n1", own, [each for each in failed_ms if since_ms <= each < until_ms])
    events = [timed for each in items for timed in (each.events() if type(each) is SampleColumns else [each])]
    in_columns = sum(len(each.times_ms) for each in items if type(each) is SampleColumns)
    return [*map(_comparable, events), *scrapes.xids], in_columns


def _comparable(timed):
    if type(event := timed.event) is not Samples:
        return timed
    columns = {name: event.values[at :: len(event.metrics)] for at, name in enumerate(event.metrics)}
    return timed.time_ms, event.interval_ms, event.gpus, columns


@pytest.mark.parametrize("seed", [*range(15), 26])
def test_skipping_unchanged_pages_changes_no_event(seed, monkeypatch):
    events, in_columns = _scraped(seed)
    monkeypatch.setattr(PageColumns, "next_change", lambda _, after: after + 1)
    assert _scraped(seed) == (events, 0)
    assert in_columns
