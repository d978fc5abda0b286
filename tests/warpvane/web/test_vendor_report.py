"""A job's trouble that has taken its cause's blame is still no fault of the card."""

from msgspec.structs import replace

from schemas.incidents import GpuRef, Severity
from sinks.incidents.faults import is_urgent
from sinks.ledger.prices import Prices, PriceSettings
from tests.support.scenarios import WAITING, Scenario
from warpvane.reports.gpu_incidents import on_gpu
from warpvane.web.views import vendor_report
from warpvane.web.views.gpu_page import Card, GpuDetail


class View:
    now_ms, scope = 0, None


def fault_and_hang():
    return Scenario(30, 2, 30).xid(10, 79, 1).set(10, **WAITING).incidents()


def test_a_hang_is_not_listed_for_the_vendor(monkeypatch):
    monkeypatch.setattr(vendor_report, "_readings", lambda *_: {})
    incidents = [on_gpu(Prices(PriceSettings()).apply(each), GpuRef("n1", 1)) for each in fault_and_hang()]
    report = vendor_report.vendor_report(
        View(), GpuDetail("test", "n1", "1", Card(1, None), None, incidents=incidents)
    )
    assert ("critical xid" in report, "hang" in report) == (True, False)


def test_a_hang_does_not_make_a_warning_urgent():
    alert, hang = fault_and_hang()
    symptoms = tuple(each for each in alert.faults if each.kind == "hang")
    warning = replace(alert, severity=Severity.WARNING, faults=symptoms)
    assert (len(symptoms) > 0, is_urgent(alert), is_urgent(hang), is_urgent(warning)) == (
        True,
        True,
        False,
        False,
    )
