"""Remove the placeholder values that exports write in place of a missing id."""

from functools import cache

import pyarrow as pa
import pyarrow.compute as pc

_PADDINGS = ("", " ", "  ", "   ", "\t", "\xa0")


def replace_placeholders(values: pa.Array, placeholders: tuple[str, ...]) -> pa.Array:
    """Return the strings `values` with null for each of `placeholders`, in any common case and padding."""
    is_placeholder = pc.is_in(values, _build_variants(placeholders))
    return pc.if_else(is_placeholder, None, values) if is_placeholder.true_count else values


@cache
def _build_variants(placeholders: tuple[str, ...]) -> pa.Array:
    """Return every case and padding. A set lookup is many times faster than trimming and folding each id."""
    cased_words = {
        variant for word in placeholders for variant in (word, word.lower(), word.upper(), word.title())
    }
    variants = {
        prefix + word + suffix for word in cased_words for prefix in _PADDINGS for suffix in _PADDINGS
    }
    return pa.array(variants, pa.string())
