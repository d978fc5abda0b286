"""How long a ranking is kept, on a clock that moves only when the test says."""

from types import SimpleNamespace

import pytest

from schemas.store import StoreUnavailableError
from sinks.clock import wall_clock
from warpvane.reliability.lemons import USUAL_PERIOD
from warpvane.web.views import rankings


@pytest.fixture
def fleet(monkeypatch):
    fleet = SimpleNamespace(now_s=0, takes_s=2, made=0, is_down=False, kept=rankings.Rankings(None, None))

    def find_ranking(*_):
        if fleet.is_down:
            raise StoreUnavailableError("down")
        fleet.now_s, fleet.made = fleet.now_s + fleet.takes_s, fleet.made + 1
        return fleet.made

    def ask_at(now_s):
        fleet.now_s = now_s
        return fleet.kept.until_now(wall_clock() - USUAL_PERIOD, wall_clock())

    def renew_at(now_s):
        fleet.now_s = now_s
        fleet.kept.renew()
        return fleet.made

    monkeypatch.setattr(rankings, "find_ranking", find_ranking)
    monkeypatch.setattr(rankings, "time", SimpleNamespace(monotonic=lambda: fleet.now_s))
    fleet.ask_at, fleet.renew_at = ask_at, renew_at
    return fleet


def test_a_slow_ranking_is_renewed_before_a_request_has_to_wait_again(fleet):
    assert [fleet.renew_at(0), fleet.ask_at(0), fleet.renew_at(100), fleet.renew_at(180)] == [0, 1, 1, 2]
    assert fleet.ask_at(300) == 2


def test_a_quick_ranking_is_made_only_when_it_is_asked_for(fleet):
    fleet.takes_s = 0.1
    assert [fleet.ask_at(0), fleet.ask_at(5), fleet.renew_at(100), fleet.ask_at(100)] == [1, 1, 1, 2]


def test_a_failed_renewal_hides_no_outage(fleet):
    fleet.ask_at(0)
    fleet.is_down = True
    assert [fleet.renew_at(180), fleet.ask_at(190)] == [1, 1]
    with pytest.raises(StoreUnavailableError):
        fleet.ask_at(210)
