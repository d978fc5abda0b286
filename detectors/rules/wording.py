"""What a rule's incident says."""

import traceback
from collections.abc import Mapping
from math import isnan

from detectors.rules.interface import CustomDetector
from detectors.rules.settings import Rule
from detectors.verdicts import Case
from schemas.text import digest, duration, listed

_MAX_QUOTED_CHARS = 160


def condition_of(rule: Rule) -> str:
    return " ".join(rule.when.split()) or f"the detector {rule.detector}"


def reference(rule: Rule) -> str:
    """All that decides whether the rule is met, so that an incident of an earlier version can be told."""
    # Options may be long or secret.
    options = f" (options {digest(sorted(rule.options.items()))})" if rule.options else ""
    return condition_of(rule) + options


def summary(rule: Rule, case: Case, means: Mapping[str, float], units: Mapping[str, str]) -> str:
    """`case` has the GPUs that the means are of."""
    met, lasted = duration(min(case.suspected_s, case.lasted_s)), duration(case.lasted_s)
    period = lasted if met == lasted else f"{met} of the last {lasted}"
    condition = condition_of(rule)
    quoted = f" (`{condition}`)" if rule.when and len(condition) <= _MAX_QUOTED_CHARS else ""
    figures = [f"{name} at {_figure(mean, units[name])}" for name, mean in means.items() if not isnan(mean)]
    return (
        (f"{_sentence(rule.summary)} " if rule.summary else "")
        + f"{case.names} {case.verb('has', 'have')} met the rule {rule.name}{quoted} for {period}"
        + (f" under {case.job}" if case.job else "")
        + (f", with {listed(figures, len(figures))} on average" if figures else "")
    )


def action(rule: Rule, case: Case) -> str:
    if not rule.action:
        return (
            f"Ask whoever wrote the rule {rule.name} what to do, and add the answer as the rule's `action`."
        )
    gpus = ",".join(gpu.argument for gpu in case.gpus if gpu.node == case.node)
    return _sentence(rule.action).replace("{gpu}", gpus)


def failure(rule: Rule, detector: CustomDetector, error: Exception) -> str:
    """It names the last line of the user's own that ran, which is of more use than one deep in numpy."""
    module = type(detector).evaluate.__module__
    frames = traceback.walk_tb(error.__traceback__)
    own = [
        (frame.f_code.co_filename, line)
        for frame, line in frames
        if frame.f_globals.get("__name__") == module
    ]
    place = f" ({own[-1][0].rpartition('/')[2]}, line {own[-1][1]})" if own else ""
    return (
        f"The rule {rule.name} is not being checked, because {condition_of(rule)} fails with "
        f"{type(error).__name__}: {str(error)[:200]}{place}."
    )


def _sentence(text: str) -> str:
    text = " ".join(text.split())
    return text if text.endswith((".", "!", "?")) else f"{text}."


def _figure(value: float, unit: str) -> str:
    """
    >>> _figure(84.26, "°C"), _figure(0.0512, ""), _figure(97.0, "%"), _figure(46_000.4, "MiB")
    ('84.3 °C', '0.0512', '97%', '46,000 MiB')
    """
    number = f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return f"{number}{'' if unit in ('', '%') else ' '}{unit}"
