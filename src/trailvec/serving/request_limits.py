"""Size limits of a request. They apply before validation, so the JSON may have any shape."""

from typing import Any, NamedTuple

from starlette.exceptions import HTTPException

from trailvec.ranking.filter_options import FILTER_SPECS
from trailvec.state.live_events import MAX_TEXT_LENGTH

MAX_BODY_BYTES = 4 * 2**20
MAX_QUERIES = 1_000
MAX_EVENTS = 100_000
MAX_RESULTS = 100_000
"""The number of queries times the sum of offset and k."""
MAX_OFFSET = 10_000
"""A page is ranked together with all that precede it."""
MAX_CANDIDATES = 5_000
"""In a request to /rank. One feature compares all pairs of them."""
MAX_FIELDS = 50
MAX_DETAIL_VALUES = 200_000
"""The number of results times their fields, among which a reason counts as one."""
MAX_FILTER_IDS = 500_000
"""In each of allowed and denied. About as many 5-character ids fit in MAX_BODY_BYTES."""
MAX_CONDITIONS = 1_000
"""In each of CONDITION_FIELDS. A condition costs one pass over the catalogue."""
MAX_CONDITION_VALUES = 10_000
"""In all the lists of one of CONDITION_FIELDS."""
MAX_OBJECT_KEYS = 100
"""In the body, and in an event. Validation reports every unknown key of an object."""
MAX_CONTAINERS = 250_000
"""Arrays and objects: one for each event and each session, with a margin. Decoding them holds the GIL."""

CONDITION_FIELDS = tuple(name for name, spec in FILTER_SPECS.items() if spec.flat_type == "expressions")
_ID_LIST_FIELDS = tuple(name for name, spec in FILTER_SPECS.items() if spec.flat_type == "ids")
LIMITS_DESCRIPTION = (
    f"A request may have {MAX_BODY_BYTES:,} bytes, {MAX_QUERIES:,} queries, {MAX_EVENTS:,} events, "
    f"{MAX_EVENTS:,} sessions and {MAX_RESULTS:,} results; {MAX_FILTER_IDS:,} ids in each of allowed and "
    f"denied; and {MAX_CONDITIONS:,} conditions with {MAX_CONDITION_VALUES:,} listed values in each of "
    f"{', '.join(CONDITION_FIELDS)}. It may have an offset of {MAX_OFFSET:,}, {MAX_CANDIDATES:,} candidates, "
    f"{MAX_FIELDS} names in fields, and {MAX_DETAIL_VALUES:,} field values and reasons. "
    f"user may have {MAX_TEXT_LENGTH:,} characters."
)


class RequestSize(NamedTuple):
    """The counts that determine a request's cost.

    Attributes:
        event_count: The events of all its queries.
        condition_count: The conditions in all CONDITION_FIELDS.
        boost_count: The conditions in boost.
    """

    event_count: int
    condition_count: int
    boost_count: int


def check_limit(count: int, limit: int, unit: str) -> None:
    """Raise an HTTPException with status 413 if count exceeds limit.

    Args:
        count: The request's count.
        limit: The largest permitted count.
        unit: What was counted, as a plural noun for the message.
    """
    if count > limit:
        raise HTTPException(413, f"A request may have {limit:,} {unit}, and this has {count:,}.")


def build_overload_error() -> HTTPException:
    """Return the error, with status 503, for a request that finds its queue full."""
    return HTTPException(503, "The server is overloaded. Try again shortly.", {"Retry-After": "1"})


def check_container_count(body: bytes) -> None:
    """Raise an HTTPException with status 413 if a body may hold more than MAX_CONTAINERS.

    Args:
        body: The undecoded JSON.
    """
    check_limit(body.count(b"[") + body.count(b"{"), MAX_CONTAINERS, "opening brackets, [ and {")


def check_request_size(fields: dict[str, Any], single_field: str, batch_field: str | None) -> RequestSize:
    """Return the request's size, or raise an HTTPException with status 413 that names the exceeded limit.

    Args:
        fields: The decoded, unvalidated JSON object.
        single_field: The name of the field that holds one query.
        batch_field: The name of the field that holds a list of queries, if the path has one.
    """
    check_limit(len(fields), MAX_OBJECT_KEYS, "fields")
    event_count = condition_count = boost_count = 0
    for name, value in fields.items():
        if name == single_field:
            event_count += _check_queries([value])
        elif name == "user" and type(value) is str:
            check_limit(len(value), MAX_TEXT_LENGTH, "characters in user")
        elif not isinstance(value, list | dict):
            continue
        elif name == batch_field and isinstance(value, list):
            event_count += _check_queries(value)
        elif name == "candidates":
            check_limit(len(value), MAX_CANDIDATES, "candidates")
        elif name == "fields":
            check_limit(len(value), MAX_FIELDS, "names in fields")
        elif name in _ID_LIST_FIELDS:
            check_limit(len(value), MAX_FILTER_IDS, f"ids in {name}")
        elif name in CONDITION_FIELDS:
            field_count = _check_conditions(name, value)
            condition_count += field_count
            if name == "boost":
                boost_count = field_count
    return RequestSize(event_count, condition_count, boost_count)


def _check_queries(queries: list[Any]) -> int:
    """Return the number of events. A query is a scalar, a list of events or a list of such lists."""
    check_limit(len(queries), MAX_QUERIES, "queries")
    event_count = session_count = 0
    sessions = []
    for query in queries:
        if type(query) is not list:
            event_count += 1
        elif query and type(query[0]) is list:
            session_count += len(query)
            check_limit(session_count, MAX_EVENTS, "sessions")
            sessions += [session for session in query if type(session) is list]
        else:
            sessions.append(query)
    event_count += sum(map(len, sessions))
    check_limit(event_count, MAX_EVENTS, "events")
    for session in sessions:
        for event in session:
            if type(event) is dict:
                check_limit(len(event), MAX_OBJECT_KEYS, "fields in an event")
    return event_count


def _check_conditions(name: str, conditions: list[Any] | dict[str, Any]) -> int:
    """Return the number of conditions: one for each text, and one for each key of the innermost objects."""
    unit = f"conditions in {name}"
    check_limit(len(conditions), MAX_CONDITIONS, unit)
    if isinstance(conditions, list):
        return len(conditions)
    operands: list[Any] = []
    for value in conditions.values():
        operands += value.values() if isinstance(value, dict) else [value]
    check_limit(len(operands), MAX_CONDITIONS, unit)
    value_count = sum(len(operand) for operand in operands if isinstance(operand, list))
    check_limit(value_count, MAX_CONDITION_VALUES, f"listed values in {name}")
    return len(operands)
