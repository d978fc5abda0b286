"""Brings each value into the form that its setting's type asks for, or says how to write it."""

import difflib
import re
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

import msgspec
from msgspec import inspect

from detectors.settings import Override
from sinks.ledger.prices import PriceSettings, doubts_about

# Keys, and the numbers of entries in lists, counted from 1.
Place = tuple[str | int, ...]

# What comes along with text that is copied from a page, or with a line from Windows.
_UNSEEN = " \t\r\n\u00a0\u200b\ufeff"
_TRUTHS = {"yes": True, "on": True, "no": False, "off": False}
_PLAIN: dict[type, tuple[type, str]] = {
    inspect.BoolType: (bool, "must be true or false"),
    inspect.IntType: (int, "must be a whole number, with no unit or separators, as in 3600"),
    inspect.FloatType: (float, "must be a number, with a decimal point and no unit, as in 0.5"),
    inspect.DecimalType: (Decimal, "must be a number, with a decimal point and no currency, as in 2.10"),
    inspect.StrType: (str, "must be text, in one pair of quotes"),
}
_NAME_KEYS = ("cluster", "namespace", "namespaces", "accounts")
_MAX_SHOWN_CHARS = 80


class SettingError(ValueError):
    def __init__(self, place: Place, problem: str, *, names_place: bool = False) -> None:
        super().__init__(problem if names_place or not place else f"{_describe(place)}: {problem}")
        self.place = place


def _describe(place: Place) -> str:
    """
    >>> _describe(("prices", "rates", 2, "from"))
    'prices.rates, number 2, from'
    """
    steps = (
        f", number {each}, " if isinstance(each, int) else f".{each[:_MAX_SHOWN_CHARS]}" for each in place
    )
    return "".join(steps).replace(", .", ", ").removeprefix(".").removesuffix(", ")


def _kinds_in(table: inspect.StructType) -> dict[str, Any]:
    return {field.encode_name: field.type for field in table.fields}


class Normalizer:
    """Raises SettingError. Ranges, and rules that span keys, are left to the settings' own types."""

    def __init__(self, root: inspect.StructType) -> None:
        self._root = root
        # Values that are surely mistakes, yet must not keep a service from starting.
        self.doubts: list[SettingError] = []

    def table(self, table: object, shape: inspect.StructType, place: Place = ()) -> dict[str, Any]:
        if not isinstance(table, dict):
            form = "{ key = value }" if isinstance(place[-1], int) else f"one [{_describe(place)}] heading"
            raise SettingError(place, f"must be a table of keys, with {form}")
        kinds = _kinds_in(shape)
        normalized: dict[str, Any] = {}
        for key, value in table.items():
            if key not in kinds:
                raise self._unknown(key, shape, place)
            if shape.cls is Override and key == "set" and isinstance(value, dict):
                normalized[key] = {name: self._set(name, each, (*place, key)) for name, each in value.items()}
            elif shape.cls is PriceSettings and key == "usd_per_hour" and isinstance(value, dict):
                normalized[key] = self._prices(value, (*place, key))
            else:
                normalized[key] = self._value(value, kinds[key], (*place, key))
        return normalized

    def _detector_tables(self) -> dict[str, inspect.StructType]:
        kinds = _kinds_in(_kinds_in(self._root)["detection"])
        return {name: kind for name, kind in kinds.items() if isinstance(kind, inspect.StructType)}

    def _set(self, detector: str, given: object, place: Place) -> object:
        """Unknown names are left to the override, which knows the detectors."""
        section = self._detector_tables().get(detector)
        if not (section and isinstance(given, dict)):
            return given
        known = {key: value for key, value in given.items() if key in _kinds_in(section)}
        return given | self.table(known, section, (*place, detector))

    def _prices(self, given: dict[str, object], place: Place) -> dict[str, Decimal]:
        prices = {}
        for model, price in given.items():
            if model in PriceSettings.__struct_encode_fields__:
                self.doubts.append(
                    SettingError((*place, model), "is no GPU model; move it up, under [prices]")
                )
            try:
                prices[model] = _scalar(price, inspect.DecimalType())
                PriceSettings({model: prices[model]})
            except ValueError as error:
                raise SettingError((*place, model), str(error)) from None
        self.doubts += [SettingError((*place, model), doubt) for model, doubt in doubts_about(prices)]
        return prices

    def _value(self, value: Any, kind: inspect.Type, place: Place) -> Any:
        if isinstance(kind, inspect.StructType):
            return self.table(value, kind, place)
        if isinstance(kind, inspect.UnionType):
            if value == "null" and kind.includes_none:
                # msgspec's spelling of nothing, for which TOML has none.
                return value
            # Each is a value or a list of them, or a value or nothing.
            lists = [each for each in kind.types if isinstance(each, inspect.VarTupleType)]
            kind = lists[0] if lists and isinstance(value, list) else kind.types[0]
        if isinstance(kind, inspect.VarTupleType):
            item, is_list = kind.item_type, isinstance(value, list | tuple)
            if not isinstance(item, inspect.StructType):
                return [self._value(each, item, place) for each in (value if is_list else [value])]
            if not is_list:
                raise SettingError(place, "is a list, so each entry starts with [[two brackets]]")
            return [self.table(each, item, (*place, number)) for number, each in enumerate(value, 1)]
        try:
            value = _scalar(value, kind)
        except ValueError as error:
            raise SettingError(place, str(error)) from None
        if isinstance(value, str) and _is_in_entry(place) and (doubt := _doubt_about(place[-1], value)):
            self.doubts.append(SettingError(place, doubt))
        return value.upper() if place == ("prices", "currency") else value

    def _unknown(self, key: str, shape: inspect.StructType, place: Place) -> SettingError:
        known, word = list(_kinds_in(shape)), key[:_MAX_SHOWN_CHARS].lower()
        if _is_in_entry(place):
            known += [f"set.{name}" for name in self._detector_tables()] if shape.cls is Override else []
            problem = f"{_describe(place)}: unknown key {key[:_MAX_SHOWN_CHARS]}"
            near = difflib.get_close_matches(word, known, 1)
        else:
            problem = f"unknown setting {_describe((*place, key))}"
            # A right name in the wrong section is as likely as a misspelt one.
            names = {_describe((*place, own)): own for own in known} | _keys_under(self._root)
            like = difflib.get_close_matches(word, known, 1, cutoff=0.75)
            like = like or difflib.get_close_matches(word, names.values(), 1)
            near = [whole for whole, own in names.items() if own in like]
        hint = f"; did you mean {near[0]}?" if near else ""
        return SettingError((*place, key), problem + hint, names_place=True)


def _is_in_entry(place: Place) -> bool:
    return any(isinstance(each, int) for each in place)


def _keys_under(shape: inspect.StructType, place: Place = ()) -> dict[str, str]:
    """Each setting's own name, by its whole one."""
    found: dict[str, str] = {}
    for key, kind in _kinds_in(shape).items():
        own = (*place, key)
        found |= _keys_under(kind, own) if isinstance(kind, inspect.StructType) else {_describe(own): key}
    return found


def _doubt_about(key: str | int, text: str) -> str | None:
    literal = re.sub(r"\[.*\]", "", text[:_MAX_SHOWN_CHARS])
    if key in _NAME_KEYS and "," in literal:
        return "matches nothing, since no such name has a comma; give each name its own quotes or entry"
    if key == "cluster" and literal != literal.lower():
        return "matches nothing, since clusters' names are in lower case"
    return next((doubt for _, doubt in doubts_about([text])), None) if key == "model" else None


def _scalar(value: Any, kind: inspect.Type) -> Any:
    if isinstance(value, str):
        # Empty text means any or the default, which blanks must not turn into.
        value = value.strip(_UNSEEN) or value
    if isinstance(kind, inspect.EnumType):
        return _choice(value, list(kind.cls))
    if isinstance(kind, inspect.LiteralType):
        return _choice(value, kind.values)
    if type(kind) not in _PLAIN:
        return value
    wanted, how = _PLAIN[type(kind)]
    if wanted is str and type(value) is int:
        # A port, a cost centre or an account.
        value = str(value)
    if wanted is bool and isinstance(value, str):
        value = _TRUTHS.get(value.lower(), value)
    try:
        return msgspec.convert(value, wanted, strict=False)
    except msgspec.ValidationError:
        raise ValueError(how) from None


def _choice(value: object, choices: Sequence[Any]) -> object:
    def folded(word: object) -> str:
        return re.sub(r"\b[- ]\b", "_", str(word).lower())

    if isinstance(choices[0], int):
        value = _scalar(value, inspect.IntType())
    for each in choices:
        if folded(value) == folded(each):
            return each
    raise ValueError(f"must be one of {', '.join(str(each) for each in choices if each != '')}")
