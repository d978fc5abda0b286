"""A rule's `when`, as functions of whole arrays.

Python's parser reads the text, and only the forms below are built from its tree. Nothing is passed to `eval`.
"""

import ast
import difflib
import re
from collections.abc import Callable
from functools import reduce
from itertools import pairwise

import numpy as np

from detectors.arrays.columns import Floats
from detectors.rules.interface import CustomDetector, Gpus, Result
from schemas.metrics import METRICS

MAX_CHARS, MAX_DEPTH = 1000, 32
# With unknown between the other two, `and` is the least of its sides and `or` is the greatest.
_FALSE, _UNKNOWN, _TRUE = 0.0, 0.5, 1.0
_COMPARISONS: dict[type, np.ufunc] = {
    ast.Gt: np.greater,
    ast.GtE: np.greater_equal,
    ast.Lt: np.less,
    ast.LtE: np.less_equal,
    ast.Eq: np.equal,
    ast.NotEq: np.not_equal,
}
_ARITHMETIC: dict[type, np.ufunc] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
}
_FUNCTIONS = ("peers", "baseline", "abs", "min", "max")
# As in 80C, but not 0x80 or 1e3.
_WITH_UNIT = r"(?<![\w.])(?!0[xXbo])\d[\d._]*(?![eE][+-]?\d)[A-Za-z]"
# What people write in other languages, and what to write here. The first match counts.
_MISTAKES = {
    r"[{\[]": "there are no labels or ranges; use the rule's keys, such as `namespace` and `for_s`",
    r"['\"]": "text can't be compared; use the rule's keys, such as `gpu_model`",
    r"(?<![\w.])\d+,\d": "write a number with no comma, or put a space after a comma between two numbers",
    r"\b(true|false)\b": "write 1 or 0",
    r"&&|\bAND\b": "write `and`",
    r"\|\|?|\bOR\b": "write `or`",
    r"!(?!=)|\bNOT\b": "write `not`",
    r"=[<>]": "write `<=` or `>=`",
    r"(?<![<>=!])=(?!=)": "write `==` to compare",
    rf"[%°]|{_WITH_UNIT}": "write numbers with no unit; a metric's name says which unit it is in",
    r"[^A-Za-z0-9_ .,()<>=!+*/&-]": "an expression can't have this character",
}

_Term = Callable[[Gpus], Floats]


class ExpressionError(ValueError):
    """Says what is wrong, and at which character."""


class Expression(CustomDetector):
    """
    >>> expression = Expression("power_w < 0.5 * peers(power_w)")
    >>> expression.reads, expression.figures
    (('power_w',), {'power_w': 'W', 'peers(power_w)': 'W'})
    """

    def __init__(self, text: str) -> None:
        self.text = " ".join(text.split())
        self.figures: dict[str, str] = {}
        self._figures: dict[str, _Term] = {}
        self._values: dict[str, Floats] = {}
        self._condition = self._truth(self._parse(), 0)
        if not self.reads:
            raise ExpressionError("it reads no metric")

    def evaluate(self, gpus: Gpus) -> Result:
        # Inner figures come first, so each is worked out once.
        for name, term in self._figures.items():
            self._values[name] = term(gpus)
        truth = self._condition(gpus)
        figures, self._values = self._values, {}
        return Result(truth == _TRUE, truth != _UNKNOWN, figures)

    def _parse(self) -> ast.expr:
        if len(self.text) > MAX_CHARS:
            raise ExpressionError(f"it is longer than the limit of {MAX_CHARS:,} characters")
        for pattern, advice in _MISTAKES.items():
            if found := re.search(pattern, self.text):
                raise self._error(found.start(), advice)
        try:
            return ast.parse(self.text, mode="eval").body
        except SyntaxError as error:
            place = error.offset - 1 if error.offset else len(self.text)
            raise self._error(place, error.msg.partition(". ")[0]) from None
        except (RecursionError, MemoryError):
            raise self._too_deep(0) from None

    def _error(self, place: int, problem: str) -> ExpressionError:
        rest = self.text[place : place + 30]
        return ExpressionError(
            f"at character {place + 1} (`{rest}`), {problem}" if rest else f"at its end, {problem}"
        )

    def _too_deep(self, place: int) -> ExpressionError:
        return self._error(place, f"it is nested deeper than the limit of {MAX_DEPTH}")

    def _truth(self, node: ast.expr, depth: int) -> _Term:
        if (depth := depth + 1) > MAX_DEPTH:
            raise self._too_deep(node.col_offset)
        match node:
            case ast.BoolOp():
                join = np.minimum if isinstance(node.op, ast.And) else np.maximum
                return _applied(join, [self._truth(each, depth) for each in node.values])
            case ast.UnaryOp(op=ast.Not()):
                operand = self._truth(node.operand, depth)
                return lambda gpus: _TRUE - operand(gpus)
            case ast.Compare() if all(type(each) in _COMPARISONS for each in node.ops):
                sides = pairwise(self._number(each, depth) for each in (node.left, *node.comparators))
                steps = zip(node.ops, sides, strict=True)
                return _applied(np.minimum, [_compared(_COMPARISONS[type(op)], *pair) for op, pair in steps])
        raise self._error(node.col_offset, "a comparison is needed, such as `power_w > 300`")

    def _number(self, node: ast.expr, depth: int) -> _Term:
        if (depth := depth + 1) > MAX_DEPTH:
            raise self._too_deep(node.col_offset)
        match node:
            case ast.Constant(value=int() | float() as value) if not isinstance(value, bool):
                if abs(value) > 1e300:
                    raise self._error(node.col_offset, "the number is too large")
                constant = np.array(value, np.float64)
                return lambda _: constant
            case ast.Name(id=name):
                return self._figure(name, self._read(node), lambda gpus: gpus.metric(name))
            case ast.UnaryOp(op=ast.USub()):
                operand = self._number(node.operand, depth)
                return lambda gpus: -operand(gpus)
            case ast.BinOp() if type(node.op) in _ARITHMETIC:
                sides = [self._number(each, depth) for each in (node.left, node.right)]
                return _finite(_applied(_ARITHMETIC[type(node.op)], sides))
            case ast.BinOp(op=ast.BitAnd()):
                return self._bits(node, depth)
            case ast.Call(func=ast.Name(id=name), keywords=[]):
                return self._call(name, node, depth)
        raise self._error(node.col_offset, "a number, a metric, or arithmetic with + - * / is needed")

    def _bits(self, node: ast.BinOp, depth: int) -> _Term:
        # Any other use is most likely meant as `and`, and would be read as something else without a word.
        match node.left, node.right:
            case ast.Name(id=name), ast.Constant(value=int(bits)) if name in _MASKS and 0 < bits < 2**32:
                mask = self._number(node.left, depth)
                return lambda gpus: (np.fmax(mask(gpus), 0).astype(np.int64) & bits) + 0 * mask(gpus)
        advice = (
            "write `and` to join conditions; `&` only tests a mask's bits, as in `clock_reasons & 0x80 > 0`"
        )
        raise self._error(self.text.index("&", node.left.end_col_offset), advice)

    def _call(self, name: str, node: ast.Call, depth: int) -> _Term:
        match name, node.args:
            case "baseline", [ast.Name(id=metric) as argument]:
                return self._figure(
                    f"baseline({metric})", self._read(argument), lambda gpus: gpus.baseline(metric)
                )
            case "peers", [argument]:
                values = self._number(argument, depth)
                unit = METRICS[argument.id].unit if isinstance(argument, ast.Name) else ""
                return self._figure(ast.unparse(node), unit, lambda gpus: gpus.peers(values(gpus)))
            case "abs", [argument]:
                values = self._number(argument, depth)
                return lambda gpus: np.abs(values(gpus))
            case "min" | "max", [_, _, *_]:
                pick = np.minimum if name == "min" else np.maximum
                return _applied(pick, [self._number(each, depth) for each in node.args])
        takes = {"baseline": "one metric's name", "min": "two or more values", "max": "two or more values"}
        problem = f"{name}() takes {takes.get(name, 'one value')}"
        if name not in _FUNCTIONS:
            problem = f"there is no function {name}; there are {', '.join(_FUNCTIONS)}"
        raise self._error(node.col_offset, problem)

    def _read(self, metric: ast.Name) -> str:
        """Notes that this metric is read, and returns its unit."""
        if metric.id not in METRICS:
            raise self._error(metric.col_offset, unknown_metric(metric.id))
        self.reads = tuple(dict.fromkeys([*self.reads, metric.id]))
        return METRICS[metric.id].unit

    def _figure(self, name: str, unit: str, term: _Term) -> _Term:
        self.figures[name] = unit
        self._figures.setdefault(name, term)
        return lambda _: self._values[name]


_MASKS = [name for name, each in METRICS.items() if each.type == "mask"]


def unknown_metric(name: str) -> str:
    """
    >>> unknown_metric("DCGM_FI_DEV_GPU_TEMP")
    'there is no metric DCGM_FI_DEV_GPU_TEMP; did you mean temperature_c?'
    >>> unknown_metric("tensor_pct")
    'there is no metric tensor_pct; did you mean tensor_activity_pct?'
    """
    theirs = [each.name for each in METRICS.values() if name.upper().endswith(tuple(each.dcgm.split()))]
    longer = [each for each in METRICS if set(name.lower().split("_")) <= set(each.split("_"))]
    near = theirs or sorted(longer, key=len) or difflib.get_close_matches(name.lower(), METRICS, 1)
    return f"there is no metric {name[:80]}" + (f"; did you mean {near[0]}?" if near else "")


def _applied(join: np.ufunc, terms: list[_Term]) -> _Term:
    return lambda gpus: reduce(join, [term(gpus) for term in terms])


def _finite(term: _Term) -> _Term:
    """A division by zero is unknown."""
    return lambda gpus: np.where(np.isinf(values := term(gpus)), np.nan, values)


def _compared(compare: np.ufunc, left: _Term, right: _Term) -> _Term:
    def truth(gpus: Gpus) -> Floats:
        one, other = left(gpus), right(gpus)
        return np.where(np.isnan(one + other), _UNKNOWN, np.where(compare(one, other), _TRUE, _FALSE))

    return truth
