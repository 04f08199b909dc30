"""Turn pydantic's errors for a request body into one message that names the field to fix."""

lazy from difflib import get_close_matches

from pydantic import BaseModel, ValidationError

from trailvec.serving.payloads import REQUEST_TYPES, QueryRequest
from trailvec.serving.write_payloads import UserEventPayload

# Bounds on the caller's text that an error message repeats.
_MAX_REPORTED_FIELDS = 10
_MAX_FIELD_NAME_LENGTH = 80
_MIN_SUGGESTION_SIMILARITY = 0.7
"""difflib's ratio. A typo such as "deneid" has over 0.8, and the unrelated "user" and "same" have 0.5."""

_JSON_TYPE_MESSAGES = frozendict(
    list_type="Input should be a valid array", dict_type="Input should be an object"
)
"""By pydantic's error type. Its own messages name Python's types when it validates decoded JSON."""
_QUERY_FIELDS = frozenset(("item", "items", "sessions", "candidates"))
"""The fields that hold queries on some path. An error in one of them also states the path's usage."""


def format_validation_error(request_type: type[BaseModel], error: ValidationError) -> str:
    """Return one message, which names the unknown fields or else the most specific invalid value.

    Args:
        request_type: The schema of the request's path.
        error: The error from validating a body against it.
    """
    details = error.errors(include_url=False, include_input=False)
    unknown_locations = [detail["loc"] for detail in details if detail["type"] == "extra_forbidden"]
    if unknown_locations:
        return _format_unknown_fields(request_type, unknown_locations)
    # A union fails once for each of its members. The member with the deepest error was most likely intended.
    detail = max(details, key=lambda detail: len(_format_path_segments(detail["loc"])))
    field_name = detail["loc"][0]
    path = f"{field_name}{''.join(_format_path_segments(detail['loc']))}"
    message = f"{path}: {_JSON_TYPE_MESSAGES.get(detail['type'], detail['msg'])}."
    if field_name in _QUERY_FIELDS and issubclass(request_type, QueryRequest):
        return f"{message} {request_type.USAGE}"
    return message


def _format_unknown_fields(request_type: type[BaseModel], locations: list[tuple[int | str, ...]]) -> str:
    distinct_names = dict.fromkeys(repr(location[-1])[:_MAX_FIELD_NAME_LENGTH] for location in locations)
    names = ", ".join(list(distinct_names)[:_MAX_REPORTED_FIELDS])
    top_level_name, *nested_path = locations[0]
    if nested_path:
        return f"Unknown field {names} in {top_level_name}."
    return (
        f"Unknown field {names}. {_suggest_field(request_type, str(top_level_name)[:_MAX_FIELD_NAME_LENGTH])}"
    )


def _suggest_field(request_type: type[BaseModel], name: str) -> str:
    """Return advice on an unknown field: the paths that have it, a similar name, or else all valid names."""
    paths = [path for path, other_type in REQUEST_TYPES.items() if name in other_type.model_fields]
    if paths and issubclass(request_type, QueryRequest):
        usage = f" {request_type.USAGE}" if name in _QUERY_FIELDS else ""
        return f"{name!r} belongs to {' and '.join(paths)}.{usage}"
    suggestions = get_close_matches(name, request_type.model_fields, n=1, cutoff=_MIN_SUGGESTION_SIMILARITY)
    if suggestions:
        return f"Did you mean {suggestions[0]!r}?"
    return f"The fields are: {', '.join(sorted(request_type.model_fields))}."


def _format_path_segments(location: tuple[int | str, ...]) -> list[str]:
    """Return the path within a top-level field, without the names that pydantic gives to union members."""
    segments = []
    for segment in location[1:]:
        if isinstance(segment, int):
            segments.append(f"[{segment}]")
        elif segment in UserEventPayload.__annotations__:
            segments.append(f".{segment}")
    return segments
