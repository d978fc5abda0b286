"""How many steps to ask for at once."""

from collectors.prometheus.api import TooMuchError
from schemas.errors import UserError

# Prometheus refuses more than 11,000 points a series.
_MAX_STEPS = 10_000


class StretchLength:
    def __init__(self, first_steps: int, least_steps: int, points_at_once: int) -> None:
        """`points_at_once` is of all metrics in one stretch, which wait in memory together."""
        self.steps = first_steps
        self._least_steps, self._most_steps = least_steps, _MAX_STEPS
        self._points_at_once = points_at_once

    def answered(self, series: int) -> None:
        if series:
            self.steps = min(max(self._points_at_once // series, self._least_steps), self._most_steps)

    def refused(self, stretch: range, error: TooMuchError) -> None:
        if len(stretch) <= self._least_steps:
            raise UserError(f"{error}; choose fewer nodes with --match") from None
        self.steps = self._most_steps = len(stretch) // 2
