"""Arithmetic that works on one reading and on a numpy column of readings alike, with NaN for missing.

A rule that is written with these serves a node's collector, which doesn't import numpy, and the readers of
history, which take thousands of moments at once.
"""

from collections.abc import Iterable, Mapping
from math import nan
from typing import Any, TypeAlias

# A number or a truth value, or an array of them.
Value: TypeAlias = Any


def choose(condition: Value, if_true: Value, if_false: Value) -> Value:
    if type(condition) is bool:
        return if_true if condition else if_false
    return condition.__array_namespace__().where(condition, if_true, if_false)


def is_known(value: Value) -> Value:
    return value == value


def or_else(value: Value, stand_in: Value) -> Value:
    return choose(is_known(value), value, stand_in)


def highest(values: Iterable[Value]) -> Value:
    """
    >>> highest([nan, 2.0, 1.0]), highest([])
    (2.0, nan)
    """
    found = nan
    for value in values:
        found = choose(value > found, value, or_else(found, value))
    return found


def rounded(value: Value) -> Value:
    return round(value, 0) if isinstance(value, int | float) else value.round()


def fill(metrics: dict[str, Value], name: str, stand_in: Value) -> None:
    metrics[name] = or_else(metrics[name], stand_in) if name in metrics else stand_in


def only_known(metrics: Mapping[str, float]) -> dict[str, float]:
    return {name: value for name, value in metrics.items() if value == value}
