"""Parse numbers as shops write them: with a currency, and with any locale's separators.

Babel validates each distinct digit pattern once, so a million prices cost a few calls.
"""

import re
from functools import cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa
lazy import pyarrow.compute as pc
lazy from babel.numbers import NumberFormatError, get_group_symbol, list_currencies, parse_decimal

from trailvec.data.ragged import BoolArray, FloatArray

PLAIN_NUMBERS_KEY = b"trailvec.plain_numbers"
"""The schema metadata of a table whose source has typed numbers, and for which `trust_plain` holds."""

_PLAIN_NUMBER_PATTERN = r"^[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?$"
_CURRENCY_PATTERN = r"(?:[A-Z]{0,3}\p{Sc}[A-Z]{0,3}|\pL{1,4}\.?)?"
_AMOUNT_PATTERN = (
    rf"^(?P<sign>[-+]?) ?(?P<prefix>{_CURRENCY_PATTERN})(?P<gap> ?)(?P<inner_sign>[-+]?)"
    rf"(?P<digits>\d(?:[\d.,' ]*\d)?|[.,]\d+)(?:[.,]-+)? ?(?P<suffix>{_CURRENCY_PATTERN}(?: [A-Z]{{3}})?)$"
)
"""Matches "-$1,200.50", "1 200,50 zł", "$5 USD" and "12,-". The currency is validated separately."""
_CHARACTER_REPLACEMENTS = (
    (r"[\pZ\s]+", " "),
    ("[\u2212\u2013]", "-"),
    ("\u2019", "'"),
    (r"^ | $|\p{Cf}", ""),
    (r"^\((.*(?:\p{Sc}|\d[.,]\d).*)\)$|^([^-]*\d)-$", r"-\1\2"),  # Accounts write (5.00) or 5.00- for -5.
)
_CURRENCY_WORDS = (
    *("kr", "Kr", "zł", "Kč", "Ft", "lei", "лв", "руб", "грн", "Fr", "Rs", "Rp", "RM", "TL"),  # noqa: RUF001
    *("円", "元", "원", "Euro", "euro", "eur", "usd", "gbp"),
)
"""Currency symbols that are letters, and so are not in Unicode's category Sc."""
_LOCALES_BY_DECIMAL_SYMBOL = frozendict({".": ("en", "en_IN", "de_CH"), ",": ("de",)})
"""One locale for each way to group digits. A space or an apostrophe may replace its group symbol."""


class ParsedNumbers(NamedTuple):
    """The result of `parse_numbers`. Each array has one element for each text.

    Attributes:
        texts: Each number in plain decimal notation, with its written precision, or null for other text.
        is_ambiguous: Whether the value depends on an unknown decimal symbol, as in "1,234". Its text is null.
        currencies: The distinct currencies, if the amounts are in more than one.
    """

    texts: pa.Array
    is_ambiguous: BoolArray
    currencies: list[str]

    @property
    def values(self) -> FloatArray:
        """float64, with NaN for a text that is not a finite number."""
        values = self.texts.cast(pa.float64()).to_numpy(zero_copy_only=False)
        return np.where(np.isfinite(values), values, np.nan)


def parse_numbers(
    texts: pa.Array, decimal_symbol: str | None = None, *, trust_plain: bool = False
) -> ParsedNumbers:
    """Return the numbers among the values of one column.

    Args:
        texts: Strings, none of them null.
        decimal_symbol: "." or ",", which decides a value such as "1,234". By default the other values do.
        trust_plain: Whether a program wrote the values, so that "1.234" with no currency is a fraction.
    """
    is_plain = pc.match_substring_regex(texts, _PLAIN_NUMBER_PATTERN)
    could_be_grouped = not trust_plain and pc.match_substring_regex(texts, r"\.\d{3}$").true_count
    if not is_plain.false_count and not could_be_grouped:
        return ParsedNumbers(texts, np.zeros(len(texts), bool), [])

    # Only full-width text is normalized, because NFKC would also turn a superscript into a digit.
    is_full_width = pc.match_substring_regex(texts, "[\uff10-\uff19]")
    cleaned_texts = pc.if_else(is_full_width, pc.utf8_normalize(texts, "NFKC"), texts)
    for pattern, replacement in _CHARACTER_REPLACEMENTS:
        cleaned_texts = pc.replace_substring_regex(cleaned_texts, pattern, replacement)
    digits, is_negative, currencies = _split_amounts(cleaned_texts)
    point_texts = _read_digits(digits, ".")
    comma_texts = _read_digits(digits, ",")
    is_disputed = pc.not_equal(point_texts, comma_texts).fill_null(False)
    if decimal_symbol is None:
        needs_point = comma_texts.null_count > pc.coalesce(point_texts, comma_texts).null_count
        needs_comma = point_texts.null_count > pc.coalesce(point_texts, comma_texts).null_count
        if needs_point != needs_comma:
            decimal_symbol = "." if needs_point else ","
        elif trust_plain and not needs_comma:
            is_disputed = pc.and_not(is_disputed, is_plain)

    readings = (comma_texts, point_texts) if decimal_symbol == "," else (point_texts, comma_texts)
    sign_texts = pc.if_else(is_negative, "-", "")
    amounts = pc.binary_join_element_wise(sign_texts, pc.coalesce(*readings), "")
    numbers = pc.coalesce(amounts, _select_texts(texts, is_plain))  # An exponent is plain, but not an amount.
    if decimal_symbol is not None:
        return ParsedNumbers(numbers, np.zeros(len(texts), bool), currencies)
    numbers = _select_texts(numbers, pc.invert(is_disputed))
    return ParsedNumbers(numbers, np.asarray(is_disputed, bool), currencies)


def _select_texts(texts: pa.Array, mask: pa.Array) -> pa.Array:
    """Return `texts` with null where `mask` is false."""
    return pc.if_else(mask, texts, None)


def _split_amounts(texts: pa.Array) -> tuple[pa.Array, pa.Array, list[str]]:
    """Return the digits and separators of each amount, whether it is negative, and any mixed currencies."""
    matches = pc.extract_regex(texts, _AMOUNT_PATTERN)
    sign, prefix, gap, inner_sign, digits, suffix = matches.flatten()
    affixes = pc.unique(pa.concat_arrays([prefix, suffix])).drop_null().to_pylist()
    currencies = [affix for affix in affixes if not affix or _is_currency(affix)]
    currency_set = pa.array(currencies, pa.string())
    is_amount = pc.and_(pc.is_in(prefix, currency_set), pc.is_in(suffix, currency_set))
    # PEN and CUP are currencies, but PEN12 is a product code.
    unspaced_text = pc.binary_join_element_wise(prefix, gap, inner_sign, digits, "")
    is_code = pc.match_substring_regex(unspaced_text, r"^\pL+-?\d+$")
    is_amount = pc.and_not(is_amount, is_code.fill_null(False))
    is_negative = pc.or_(pc.equal(sign, "-"), pc.equal(inner_sign, "-"))
    used_affixes = pa.concat_arrays([prefix.filter(is_amount), suffix.filter(is_amount)])
    mixed_currencies = _find_mixed_currencies(pc.unique(used_affixes).to_pylist())
    return _select_texts(digits, is_amount), is_negative, mixed_currencies


def _is_currency(affix: str) -> bool:
    """Return whether each word of `affix` is a currency's symbol or ISO 4217 code."""
    return all(
        not word.isalpha() or word in _CURRENCY_WORDS or word in _get_currency_codes()
        for word in affix.replace(".", "").split()
    )


def _find_mixed_currencies(affixes: list[str]) -> list[str]:
    """Return the codes if there are several, or else the symbols if there are several. "$" may mean USD."""
    words = {word for affix in affixes for word in affix.split()}
    codes = {word for word in words if re.fullmatch("[A-Z]{3}", word)}
    symbols = {word for word in words if not word.rstrip(".").isalpha()}
    return next((sorted(names) for names in (codes, symbols) if len(names) > 1), [])


@cache
def _get_currency_codes() -> set[str]:
    return list_currencies()


def _read_digits(digits: pa.Array, decimal_symbol: str) -> pa.Array:
    """Return `digits` in plain notation, or null where `decimal_symbol` makes their separators invalid."""
    # Whether the separators are valid depends only on their positions, and on a leading zero.
    patterns = pc.replace_substring_regex(pc.replace_substring_regex(digits, "^0", "z"), r"\d", "1")
    valid_patterns = [
        pattern
        for pattern in pc.unique(patterns).drop_null().to_pylist()
        if _is_valid_number(pattern.replace("z", "0"), decimal_symbol)
    ]
    ungrouped = pc.replace_substring_regex(digits, rf"[^\d{decimal_symbol}]", "")
    is_valid = pc.is_in(patterns, pa.array(valid_patterns, pa.string()))
    return _select_texts(pc.replace_substring(ungrouped, decimal_symbol, "."), is_valid)


def _is_valid_number(text: str, decimal_symbol: str) -> bool:
    """Return whether a locale with `decimal_symbol` writes a number as `text`."""
    if not re.search("[, ']", text) and decimal_symbol == ".":
        return text.count(".") <= 1
    if text.isdigit():
        return True
    for locale in _LOCALES_BY_DECIMAL_SYMBOL[decimal_symbol]:
        group_symbol = get_group_symbol(locale)
        if group_symbol in text and re.search("[ ']", text.replace(group_symbol, "")):
            continue  # A number has one group symbol.
        try:
            parse_decimal(re.sub("[ ']", group_symbol, text), locale, strict=True)
        except NumberFormatError, ArithmeticError:  # The latter is for more digits than a Decimal holds.
            continue
        return True
    return False
