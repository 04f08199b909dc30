"""Match column names to roles, such as user, item and time, for logs and catalogues."""

import difflib
import re
import unicodedata
from collections.abc import Collection, Iterable
from functools import lru_cache

from trailvec.errors import DataError
from trailvec.settings.log import LogSettings

COLUMN_ROLES = ("user", "session", "item", "time", "event", "label", "event_id")
MATRIX_ITEM_COLUMN = "column names"
"""The value of the setting `item` for a log that has a column for each item."""

# A name's rank for a role is the index of the pattern that it matches, plus the offset of the type of
# match. An exact match has no offset, and a lower rank is more likely.
_VARIANT_MATCH_RANK = 5
"""The name matches without a qualifier, as in `session_id_hash`, or with "id" moved, as in `id_product`."""
NESTED_MATCH_RANK = 10
"""The last one or two parts of a dotted path match, as in `context.user.id`."""
SUFFIX_MATCH_RANK = 20
"""The last words match, as in `web_visitor_id`."""
FALLBACK_MATCH_RANK = 30
"""Only the role's pattern in _FALLBACK_PATTERNS matches."""
_WEAK_TIME_MATCH_RANK = FALLBACK_MATCH_RANK + 1
"""The name merely ends like a time, as in `seen_at`, so the column's values must confirm the role."""

_NAME_PATTERNS = {
    "user": (
        "user(id)?|uid|customer|(customer|member|shopper|reviewer)id",
        "visitor|(visitor|client|anonymous|distinct|userpseudo|fullvisitor)id",
        "(user|customer|member|household|buyer|visitor|person|listener|player)"
        "(id|key|uuid|no|number|code|token)"
        "|household|username",
        "(device|cookie|account|profile)id",
        "(user|customer|billing|buyer)?email(address)?",
    ),
    "session": ("(user|ga)?session(id|key)?|sid|visitid", "(session|visit)(uuid|guid|key|token)"),
    "basket": (
        "invoice(no|id|number)?|(order|basket|cart|transaction|receipt|playlist)(id|no|number)|basket",
        "(order|invoice|basket|receipt|transaction|txn|bill|ticket|purchase|checkout)"
        "(id|no|nr|num|number|key|ref|reference)|receipt|transaction",
    ),
    "item": (
        "item(id)?|iid|aid|sku(id)?|stockcode|asin|product(id|code|sku)"
        "|(article|track|song|movie|video|content|listing|book|game)id",
        "product|article|track|song|movie|items|itemids|itemcode|itemno",
        "(item|product|article|track|variant|recipe|business|course|episode)"
        "(id|key|uuid|uri|no|nr|number|code|sku)"
        "|(product|sku|track|article)(id)?s|objectids?|isbn|ean|upc|gtin|barcode"
        "|(item|product|sku|track)(id)?s?(list|seq|sequence)",
    ),
    "time": (
        "(event)?(time|timestamp|ts|datetime)|(invoice|order)date|(occurred|created)at",
        "(event)?date|day",
    ),
    "event": (
        "event(type|name)?|action(type)?|behaviou?r(type)?|interaction(type)?",
        "type",
        "(feedback|activity|engagement)(type)?|(event|action)(kind|action)|actionname",
    ),
    "label": ("(item|product|article|track|song|movie)(name|title)", "title", "description", "label"),
    "event_id": ("insertid", "(event|message)(id|uuid|guid)", "uuid"),
}
"""For each role, regexes of lower-case names without punctuation, the most likely first."""
_FALLBACK_PATTERNS = {
    "item": ".*(item|product|article|track|song|movie|video|book)(name|title|description)",
    "time": ".*(timestamp|datetime).*|.*(?<!up)date"
    "|(?!dwell|life|watch|play|read|view|load|lead).*time(utc|ms)?",
    "label": ".*(name|title)",
}
_GENERIC_FIELD_PATTERN = "type|uuid|title|description|label"
"""Names that say nothing about a role when they are a nested field."""
_GENERIC_SUFFIX_PATTERN = (
    "type|uid|sid|iid|aid|day|uuid|item|user|customer|visitor|basket|invoice|transaction|receipt"
)
"""Words that say nothing about a role when they only end a name."""
_TRAILING_QUALIFIERS = (
    *("hash", "hashed", "str", "string", "raw", "value", "oid"),
    *("utc", "gmt", "ms", "epoch", "unix"),
)
_OTHER_ENTITY_PATTERN = (
    r"(parent|prev|previous|next|last|first|related|referr\w*"
    "|seller|vendor|merchant|staff|employee|admin|quote|is|has|num|n|total|count)"
)
"""Leading words that make a name refer to something else, as in `parent_sku` or `num_items`."""
_TIME_SUFFIXES = ("at", "on", "dt", "dat")
_BASKET_WORD_PATTERN = (
    "(sales)?(order|invoice|basket|receipt|transaction|trans|txn|cart|bill|ticket|purchase|checkout|sale)"
    "s?(id|no|nr|num|number|key)?"
)
_ITEM_RANK_LIMIT_BESIDE_ID = 2
"""In a catalogue with a column `id`, only a name that ranks below this is preferred to that column."""
_HEADER_CELL_LENGTH_LIMIT = 200
"""A cell of this many characters or more is not a column name."""
_MAX_LISTED_NAMES = 30
_MAX_LISTED_NAME_LENGTH = 60


def normalize_column_name(name: str) -> str:
    """Return `name` without the case, whitespace and byte order mark that vary between exports."""
    return name.strip().strip("\ufeff").casefold()


def tokenize_column_name(name: str) -> list[str]:
    """Return the lower-case words of `name`: ["invoice", "no"] for InvoiceNo, invoice_no or Invoice No."""
    spaced_name = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})", " ", name)
    return re.findall(r"[^\W_]+|#", spaced_name.casefold())


def get_field_words(name: str) -> list[str]:
    """Return the words of a column's own field: ["label"] for label:float or properties.label."""
    return tokenize_column_name(_strip_annotation(name).rpartition(".")[2])


def is_basket_column(name: str) -> bool:
    """Return whether a word of `name` denotes an order, an invoice, a receipt or the like."""
    return any(re.fullmatch(_BASKET_WORD_PATTERN, word) for word in tokenize_column_name(name))


def rank_columns_for_role(role: str, names: Iterable[str]) -> dict[str, int]:
    """Return the rank of each name that suggests a role, in input order. A lower rank is more likely.

    Args:
        role: One of COLUMN_ROLES, or "basket".
        names: Column names.
    """
    return {name: rank for name in names if (rank := _rank_name(role, name)) is not None}


def count_recognized_columns(names: Iterable[str], settings: LogSettings) -> int:
    """Return the number of distinct names that clearly suggest a role.

    Args:
        names: The cells of a possible header.
        settings: Supplies the column names that the user set, which also count.
    """
    configured_names = (getattr(settings, role) for role in COLUMN_ROLES)
    configured_keys = {strip_punctuation(name) for name in configured_names if name}
    names_by_key = {strip_punctuation(name): name for name in names if len(name) < _HEADER_CELL_LENGTH_LIMIT}
    return sum(key in configured_keys or _is_role_name(name) for key, name in names_by_key.items())


def find_column(
    role: str, names: Collection[str], requested_name: str | None = None, *, flag: str = ""
) -> str | None:
    """Return a catalogue's column for a role, by its name alone, or None if no name suggests the role.

    Args:
        role: One of COLUMN_ROLES.
        names: The catalogue's column names.
        requested_name: The name that the user set, if any.
        flag: The command-line flag that sets it, without dashes. The default is `role`.

    Raises:
        DataError: The requested column is missing, or several names are equally likely.
    """
    if requested_name:
        return resolve_column(role, requested_name, names)
    if role != "item":
        rank_limit = NESTED_MATCH_RANK
    elif "id" in map(normalize_column_name, names):
        rank_limit = _ITEM_RANK_LIMIT_BESIDE_ID
    else:
        rank_limit = FALLBACK_MATCH_RANK
    ranks = rank_columns_for_role(role, names)
    best_rank = min(ranks.values(), default=rank_limit)
    if best_rank >= rank_limit:
        return None
    matches = [name for name, rank in ranks.items() if rank == best_rank]
    if len(matches) > 1:
        raise DataError(describe_ambiguous_columns(role, matches, flag or role))
    return matches[0]


def resolve_column(role: str, requested_name: str, names: Collection[str]) -> str:
    """Return the column that the user named, ignoring case and, if necessary, punctuation.

    Args:
        role: The column's role, for messages.
        requested_name: The name that the user set.
        names: All column names.

    Raises:
        DataError: No single column matches.
    """
    for normalize in (normalize_column_name, strip_punctuation):
        matches = [name for name in names if normalize(name) == normalize(requested_name)]
        if len(matches) == 1:
            return matches[0]
    close_matches = difflib.get_close_matches(requested_name, names, 1)
    suggestion = f" Did you mean {close_matches[0]!r}?" if close_matches else ""
    raise DataError(
        f"The {role} column {requested_name!r} is not among the columns: {format_names(names)}.{suggestion}"
    )


def describe_ambiguous_columns(role: str, names: Iterable[str], flag: str) -> str:
    """Return the message for `names` that are equally likely for `role`, and that `--flag` resolves."""
    return (
        f"The columns {' and '.join(map(repr, names))} could each be the {role}. "
        f"Name the right one with --{flag}."
    )


def format_names(names: Collection[str]) -> str:
    """Return `names` quoted and comma-separated, truncated to a length that suits a message."""
    listed_names = ", ".join(repr(name[:_MAX_LISTED_NAME_LENGTH]) for name in list(names)[:_MAX_LISTED_NAMES])
    return f"{listed_names}, ..." if len(names) > _MAX_LISTED_NAMES else listed_names


def _is_role_name(name: str) -> bool:
    """Return whether the whole name, or a variant of it, matches any role."""
    ranks = (_rank_name(role, name) for role in _NAME_PATTERNS)
    return any(rank is not None and rank < NESTED_MATCH_RANK for rank in ranks)


@lru_cache(100_000)
def _rank_name(role: str, name: str) -> int | None:
    """Return the name's best rank for the role, or None if it does not suggest the role."""
    path = _strip_annotation(name)
    words = tokenize_column_name(path)
    while len(words) > 1 and words[-1] in _TRAILING_QUALIFIERS:
        words.pop()
    ranks = [
        rank_offset + pattern_index
        for rank_offset, variant in _list_name_variants(name, path.split("."), words)
        for pattern_index, pattern in enumerate(_NAME_PATTERNS[role])
        if re.fullmatch(pattern, variant)
    ]
    if role == "time" and all(rank >= SUFFIX_MATCH_RANK for rank in ranks):
        has_time_word = "tstamp" in words or (bool(words) and words[-1] in _TIME_SUFFIXES)
        ranks = [_WEAK_TIME_MATCH_RANK] if ranks or has_time_word else []
    if role in _FALLBACK_PATTERNS and re.fullmatch(_FALLBACK_PATTERNS[role], strip_punctuation(name)):
        ranks.append(FALLBACK_MATCH_RANK)
    return min(ranks, default=None)


def _list_name_variants(name: str, path_parts: list[str], words: list[str]) -> list[tuple[int, str]]:
    """Return the forms of a name to match against _NAME_PATTERNS, each after its rank offset."""
    stripped_name = strip_punctuation(name)
    variants = [(0, stripped_name), (_VARIANT_MATCH_RANK, "".join(words).replace("#", "no"))]
    if stripped_name.startswith("id"):
        variants.append((_VARIANT_MATCH_RANK, f"{stripped_name.removeprefix('id')}id"))
    if any(re.fullmatch(_OTHER_ENTITY_PATTERN, word) for word in words[:-1]):
        return variants
    if len(path_parts) > 1:
        field_name = strip_punctuation(path_parts[-1])
        singular_parent_name = strip_punctuation(path_parts[-2]).removesuffix("s")
        for variant in (field_name, singular_parent_name + field_name):
            if not re.fullmatch(_GENERIC_FIELD_PATTERN, variant):
                variants.append((NESTED_MATCH_RANK, variant))
    for start in range(1, len(words)):
        suffix = "".join(words[start:])
        if not re.fullmatch(_GENERIC_SUFFIX_PATTERN, suffix):
            variants.append((SUFFIX_MATCH_RANK, suffix))
    return variants


def _strip_annotation(name: str) -> str:
    """Return the name without a final type or remark, as in "user_id:token" or "Email (Billing)"."""
    return re.sub(r":\w+$|\s*\(.*\)\s*$", "", unicodedata.normalize("NFKC", name))


def strip_punctuation(name: str) -> str:
    """Return the name's letters and digits in lower case. A name with none matches only itself."""
    return re.sub(r"[\W_]+", "", name.casefold()) or name + "_"
