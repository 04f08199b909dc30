"""Find the items of a log that are likely charges or bookkeeping, such as postage, and no products."""

import pyarrow as pa
import pyarrow.compute as pc

_CHARGE_WORDS = "postage|shipping|delivery|carriage|freight|handling|packing|p&p|versand|porto"
_QUALIFIER_WORDS = (
    "standard|express|free|next day|same day|first class|second class|flat rate|international|domestic|local"
    "|home|extra|additional|online|web|dotcom|and|&"
)
_NON_PRODUCT_PATTERNS = (
    rf"(({_QUALIFIER_WORDS}|{_CHARGE_WORDS}) )*({_CHARGE_WORDS})"
    r"( ?(costs?|rates?|protection|insurance|kosten))?",
    r"(\S+ ){0,2}(fees?|charges|surcharges?|commission)",
    rf"({_CHARGE_WORDS}|service|bank|card|extra|late|cover) charge",
    r"((manual|price|stock|order|rounding|balance) )?adjust(ments?)?( bad debt)?",
    r"manual( entry| item| sale| charge)?|custom (amount|sale|item)|misc(ellaneous)?( item| sale)?|open item",
    r"((order|staff|manual) )?discounts?|coupon|rounding|samples|tips?|gratuity|(sales )?tax|vat",
    r"bad debt|store credit|(bottle )?deposit|test (item|product|order|sku)",
)
"""Each matches a whole name, so that a carriage clock or a manual grinder is a product."""
_NON_PRODUCT_PATTERN = f"^({'|'.join(_NON_PRODUCT_PATTERNS)})$".replace(" ", r"[\s_-]")


def find_non_products(vocabulary: pa.Table) -> pa.Table:
    """Return the rows whose label, or else id, names a charge or an adjustment, most frequent first.

    Args:
        vocabulary: Has the columns item, count and label.
    """
    names = pc.utf8_trim_whitespace(pc.coalesce(vocabulary["label"], vocabulary["item"]))
    matches = vocabulary.filter(pc.match_substring_regex(names, _NON_PRODUCT_PATTERN, ignore_case=True))
    return matches.sort_by([("count", "descending"), ("item", "ascending")])
