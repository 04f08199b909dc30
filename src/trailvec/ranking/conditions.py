"""Parse the filters `where`, `within`, `cap` and `boost`, which callers write as mappings or as text."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from trailvec.data.numbers import parse_numbers
from trailvec.data.ragged import BoolArray
from trailvec.errors import DataError
from trailvec.ranking.attributes import AttributeTable
from trailvec.ranking.filter_options import FILTER_SPECS, AmountsInput, BoostsInput, WhereInput

MIN_BOOST_FACTOR, MAX_BOOST_FACTOR = 1e-6, 1e6
"""The bounds of one boost's factor, which keep a boosted score within the range of float32."""

_EQUALITY_OPERATORS = ("=", "==", "!=")
_ORDER_OPERATORS = frozendict({"<": np.less, "<=": np.less_equal, ">": np.greater, ">=": np.greater_equal})
_CONDITION_PATTERN = re.compile(r"(.*?)(<=|>=|!=|==|<|>|=)(.*)", re.DOTALL)


class AttributeCondition(NamedTuple):
    """A condition on one catalogue attribute.

    Attributes:
        name: The attribute's name.
        operator: One of =, !=, <, <=, > and >=.
        values: The operands as text. = matches any of them and != none. The other operators have one.
    """

    name: str
    operator: str
    values: tuple[str, ...]

    def mask_items(self, attributes: AttributeTable) -> BoolArray:
        """Return the mask, [item_count], of the items that meet the condition.

        Args:
            attributes: The catalogue's attributes.

        Raises:
            DataError: The attribute is unknown, or no item has any of the values. That is most likely a
                typo, which an empty result would hide.
        """
        attribute = attributes[self.name]
        if self.operator in _ORDER_OPERATORS:
            limit = parse_number(self.values[0], f"The limit of {self.name}")
            is_match = _ORDER_OPERATORS[self.operator](attribute.require_numeric_values(), limit)
            return attribute.mask_items_with_codes(np.flatnonzero(is_match))
        codes = attribute.encode_values(self.values)
        if attribute.has_fractions or (attribute.type == "number" and not attribute.has_identifiers):
            # Equal numbers may be written differently, such as 2.5, 2.50 and $2.50.
            texts = pa.array([value.encode(errors="replace") for value in self.values], pa.string())
            is_match = np.isin(attribute.require_numeric_values(), parse_numbers(texts, ".").values)
            codes += np.flatnonzero(is_match).tolist()
        if self.values and not codes:
            raise attribute.build_unknown_value_error(self.values[0])
        mask = attribute.mask_items_with_codes(codes)
        return mask if self.operator == "=" else ~mask


def parse_where(where: WhereInput) -> list[AttributeCondition]:
    """Return the conditions that an item must all meet.

    Args:
        where: A mapping from an attribute to its values, or to a mapping from operators to values; or texts
            such as "price<5". Several texts with = for one attribute allow any of their values.
    """
    conditions = []
    if isinstance(where, Mapping):
        for name, operand in where.items():
            operands_by_operator = operand if isinstance(operand, Mapping) else {"=": operand}
            for operator, values in operands_by_operator.items():
                conditions.append(_build_condition(name, operator, values))
        return conditions
    equal_values = defaultdict[str, list[str]](list)
    for expression in _list_expressions(where, "where"):
        condition = _parse_condition(expression)
        if condition.operator == "=":
            equal_values[condition.name] += condition.values
        else:
            conditions.append(condition)
    return [_build_condition(name, "=", values) for name, values in equal_values.items()] + conditions


def parse_amounts(amounts: AmountsInput, filter_name: str) -> dict[str, float]:
    """Return a number for each attribute.

    Args:
        amounts: A mapping from attributes to numbers, or texts such as "price=30%".
        filter_name: "within" or "cap", for error messages.
    """
    if isinstance(amounts, Mapping):
        raw_amounts = amounts
    else:
        partitions = [expression.rpartition("=") for expression in _list_expressions(amounts, filter_name)]
        if not all(separator for _, separator, _ in partitions):
            example = FILTER_SPECS[filter_name].flag_example
            raise DataError(f"Write {filter_name} as attribute=number, such as {example}.")
        raw_amounts = {name.strip(): amount for name, _, amount in partitions}
    return {
        name: parse_number(amount, f"{filter_name} for {name!s:.80}") for name, amount in raw_amounts.items()
    }


def parse_boosts(boosts: BoostsInput) -> list[tuple[AttributeCondition, float]]:
    """Return each boost's condition and factor.

    Args:
        boosts: A mapping from a condition's text to a factor, or from an attribute to a factor for each of
            its values; or texts such as "brand=Acme:2".
    """
    raw_boosts: list[tuple[AttributeCondition, Any]] = []
    if isinstance(boosts, Mapping):
        for key, factors in boosts.items():
            if isinstance(factors, Mapping):
                raw_boosts += [
                    (_build_condition(key, "=", value), factor) for value, factor in factors.items()
                ]
            else:
                raw_boosts.append((_parse_condition(str(key)), factors))
    else:
        for expression in _list_expressions(boosts, "boost"):
            condition_text, separator, factor_text = expression.rpartition(":")
            if not separator:
                raise DataError(
                    f"Write the boost {expression!r:.80} as condition:factor, such as brand=Acme:2."
                )
            raw_boosts.append((_parse_condition(condition_text), factor_text))
    parsed_boosts = [
        (condition, parse_number(factor, "A boost's factor")) for condition, factor in raw_boosts
    ]
    for _, factor in parsed_boosts:
        if not MIN_BOOST_FACTOR <= factor <= MAX_BOOST_FACTOR:
            raise DataError(
                f"A boost's factor lies between {MIN_BOOST_FACTOR:g} and {MAX_BOOST_FACTOR:g}, and cannot be "
                f"{factor:g}. A factor above 1 raises a score, and one below 1 lowers it."
            )
    return parsed_boosts


def parse_number(value: Any, subject: str) -> float:
    """Return value as a finite float.

    Args:
        value: A number or its text. "30%" means 0.3.
        subject: What the value is, as the start of the error message.

    Raises:
        DataError: The value is not a finite number.
    """
    with suppress(TypeError, ValueError, OverflowError):
        is_percentage = isinstance(value, str) and value.endswith("%")
        number = float(value[:-1]) / 100 if is_percentage else float(value)
        if math.isfinite(number):
            return number
    raise DataError(f"{subject} must be a number, not {value!r:.80}.")


def _to_list(value: Any) -> list[Any]:
    """Return an iterable's elements, or a list of one for a string or another scalar."""
    return [value] if isinstance(value, str) or not isinstance(value, Iterable) else list(value)


def _list_expressions(value: Any, filter_name: str) -> list[str]:
    expressions = _to_list(value)
    if not all(isinstance(expression, str) for expression in expressions):
        example = FILTER_SPECS[filter_name].example
        raise DataError(f"{filter_name} is a mapping or text, not {value!r:.80}. Example: {example}.")
    return expressions


def _parse_condition(expression: str) -> AttributeCondition:
    match = _CONDITION_PATTERN.fullmatch(expression)
    if match is None:
        raise DataError(f"Write the condition {expression!r:.80} as attribute=value, or as in price<5.")
    name, operator, value = map(str.strip, match.groups())
    return _build_condition(name, operator, value)


def _build_condition(name: str, operator: str, operand: Any) -> AttributeCondition:
    values = _to_list(operand)
    is_valid = operator in _EQUALITY_OPERATORS or (operator in _ORDER_OPERATORS and len(values) == 1)
    if not is_valid:
        raise DataError(f"Compare {name!s:.80} by =, != or, with one number, by <, <=, > or >=.")
    # A catalogue stores booleans as the texts true and false.
    texts = tuple(str(value).lower() if isinstance(value, bool) else str(value) for value in values)
    return AttributeCondition(name, "=" if operator == "==" else operator, texts)
