"""One `[[detection.rules]]` entry."""

import re
from typing import Annotated, Any

from msgspec import Meta

from detectors.rules.checks import check_declarations
from detectors.rules.entry_points import load_detector
from detectors.rules.expression import Expression, ExpressionError
from detectors.rules.interface import CustomDetector
from detectors.settings import DetectorSettings, Match, Seconds
from schemas.incidents import Blame, Severity

MAX_RULES = 100
_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_-]{0,62}")
_Pending = Annotated[int, Meta(ge=0, le=30 * 86_400)]
_Sentence = Annotated[str, Meta(max_length=500)]


class RuleSettings(DetectorSettings, frozen=True, kw_only=True):
    """What an override can change of a rule."""

    for_s: _Pending
    clear_s: Seconds


class Rule(Match, frozen=True, kw_only=True, omit_defaults=True):
    name: str
    when: str = ""
    detector: str = ""
    options: dict[str, Any] = {}
    for_s: _Pending = 300
    clear_s: Seconds = 300
    severity: Severity = Severity.WARNING
    summary: _Sentence = ""
    action: _Sentence = ""
    blame: Blame = "unknown"

    def __post_init__(self) -> None:
        """A mistake is refused at start-up. An error that begins with a key is given that key's line."""
        if not _NAME.fullmatch(self.name):
            raise ValueError("name must be a letter and up to 62 more letters, digits, `_` or `-`")
        if bool(self.when) == bool(self.detector):
            raise ValueError(f"the rule {self.name} needs either `when` or `detector`")
        if self.options and self.when:
            raise ValueError("options must be left out, since only a `detector` takes them")
        self.condition()

    @property
    def section(self) -> RuleSettings:
        return RuleSettings(for_s=self.for_s, clear_s=self.clear_s)

    def condition(self) -> CustomDetector:
        """A new one each time, since it may keep state."""
        return self._expression() if self.when else self._custom_detector()

    def _expression(self) -> Expression:
        try:
            return Expression(self.when)
        except ExpressionError as error:
            raise ValueError(f"when must be a valid expression, but {error}") from None

    def _custom_detector(self) -> CustomDetector:
        try:
            detector = load_detector(self.detector)
        except ValueError as error:
            raise ValueError(f"detector must name an installed detector, but {error}") from None
        try:
            made = detector(**self.options)
        except Exception as error:
            key = "options" if self.options else "detector"
            raise ValueError(f"{key} must let {detector.__name__} start, but {error}") from None
        try:
            check_declarations(made)
        except ValueError as error:
            raise ValueError(f"detector must be a valid detector, but {error}") from None
        return made
