"""Infer a log's schema from a sample of its rows."""

import re
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trailvec import sql
from trailvec.data.placeholder_ids import ANONYMOUS_IDS, MISSING_ITEM_IDS
from trailvec.data.ragged import IntArray
from trailvec.errors import DataError
from trailvec.ingest.readers.forward_fill import ForwardFillSpec
from trailvec.ingest.readers.log_reader import LogChunk, LogReader
from trailvec.ingest.schema_inference.cancellations import infer_cancellation_rules
from trailvec.ingest.schema_inference.column_profile import MIN_PROFILE_ROWS, ColumnProfile
from trailvec.ingest.schema_inference.column_resolver import resolve_item_column, resolve_remaining_columns
from trailvec.ingest.schema_inference.composite_columns import (
    append_composite_columns,
    build_composite_date,
    find_date_parts,
    parse_composite_ids,
)
from trailvec.ingest.schema_inference.event_columns import infer_event_type_rules
from trailvec.ingest.schema_inference.feedback import infer_feedback_rules
from trailvec.ingest.schema_inference.item_cells import detect_item_separator, find_list_fallbacks
from trailvec.ingest.schema_inference.log_schema import LogSchema
from trailvec.ingest.schema_inference.presets import PRESETS, detect_preset
from trailvec.ingest.schema_inference.role_assignment import RoleAssignment
from trailvec.ingest.schema_inference.sampling import read_log_sample
from trailvec.settings import Settings
from trailvec.settings.column_names import (
    COLUMN_ROLES,
    format_names,
    is_basket_column,
    normalize_column_name,
    rank_columns_for_role,
    tokenize_column_name,
)
from trailvec.utils.error_redaction import register_column_names

_GA4_TIE_BREAK_COLUMNS = ("batch_page_id", "batch_ordering_id", "batch_event_index")
_SEQUENCE_COLUMN_PATTERN = (
    "(event |hit )?(seq|sequence)( (no|num|number))?|(event|hit) (index|order|number)|step"
)
_REQUIRED_ROLE_GROUPS = (("item",), ("time",), ("user", "session"))
"""Every source needs a column of each group that the log has."""
_MAX_EXACT_FLOAT32_INTEGER = 2**24
_SECONDS_PER_DAY = 86_400

_ZERO_IDS = ("0", "0.0")
_MIN_GUEST_ROW_RATIO = 5
"""How many times more rows than any other id the id 0 needs, to be the id of all guests."""
_MIN_GUEST_ROW_FRACTION = 0.1
"""The fraction of all rows that it also needs."""
_MIN_GUEST_RUNS = 4
"""The separate runs of rows that it also needs. One large basket or one active user is contiguous."""


def infer_log_schema(connection: sql.DuckDBConnection, log: LogReader, settings: Settings) -> LogSchema:
    """Return the schema of a log.

    Args:
        connection: Runs the reshaping and parsing queries.
        log: The log, of which only a sample is read.
        settings: The columns that it names take precedence over a preset's, and over inference.

    Raises:
        AmbiguousInputError: A role is missing or ambiguous.
        DataError: A named column is missing, a source lacks a required column, or times have lost precision.
    """
    register_column_names(log.columns)
    user_roles = {
        role: getattr(settings, role) for role in COLUMN_ROLES if getattr(settings, role) is not None
    }
    preset: str | None = settings.preset
    if not preset and "time" not in user_roles:
        preset = detect_preset(log.columns)
    preset_roles = PRESETS[preset].roles if preset else {}
    preset_roles = {role: name for role, name in preset_roles.items() if role not in user_roles}
    configured_roles = user_roles | preset_roles
    sample = read_log_sample(connection, log, configured_roles, preset, preset_roles.values())
    forward_fill = sample.forward_fill

    if sample.matrix:
        configured_roles = sample.matrix.roles | configured_roles

    chunks = sample.chunks
    profile = ColumnProfile(connection, [chunk.table for chunk in chunks], settings)
    date_parts = find_date_parts(profile)
    composite_date = build_composite_date(date_parts)
    composites = parse_composite_ids(configured_roles, profile.column_names)
    composites += [composite_date] if composite_date else []
    if composites:
        chunks = [
            LogChunk(append_composite_columns(table, composites), locations) for table, locations in chunks
        ]
        profile = ColumnProfile(connection, [chunk.table for chunk in chunks], settings)
    assignment = RoleAssignment(profile, configured_roles)
    assignment.reserved_columns = {*date_parts.values(), *(composite.name for composite in composites)}
    resolve_item_column(assignment, sample.list_fields)
    item_separator = None
    if item_column := assignment.roles.get("item"):
        item_separator = detect_item_separator(profile, item_column)
        item_schema = LogSchema(preset, {"item": item_column}, item_separator=item_separator)
        chunks = [item_schema.explode_items(connection, chunk) for chunk in chunks]
        profile = assignment.profile = ColumnProfile(connection, [chunk.table for chunk in chunks], settings)
    composite_date_name = composite_date.name if composite_date else None
    roles = resolve_remaining_columns(
        assignment, forward_fill.key_column if forward_fill else None, composite_date_name
    )
    _validate_source_columns(log, roles)
    if "time" in roles:
        _validate_time_precision(sample.chunks[0].table, roles["time"], profile)

    roles, fallback_columns = find_list_fallbacks(profile, roles, sample.list_fields)
    placeholders = {role: _infer_placeholders(profile, role, roles, settings) for role in roles}
    date_column = _find_date_column(profile, roles.get("time"), composite_date_name)
    has_baskets = "session" in roles and bool(sample.matrix or _is_basket_key(roles["session"], forward_fill))
    schema = LogSchema(
        preset=preset,
        roles=roles,
        forward_fill=forward_fill,
        nested_columns=_find_nested_where_columns(profile, log.columns, settings.where or ""),
        list_fallback_columns=fallback_columns,
        item_separator=item_separator,
        date_column=date_column,
        tie_break_columns=_find_tie_break_columns(profile, roles),
        placeholders=placeholders,
        matrix=sample.matrix,
        composite_columns=tuple(
            composite for composite in composites if composite.name in (date_column, *roles.values())
        ),
        has_baskets=has_baskets,
    )
    schema = replace(schema, notes=(*assignment.notes, *_describe_layout(schema, settings)))
    row_locations = np.concatenate([chunk.row_locations for chunk in chunks])
    return _add_drop_rules(schema, assignment, row_locations, sample.list_fields, settings)


def _describe_layout(schema: LogSchema, settings: Settings) -> Iterator[str]:
    """Yield a note for each inferred way of reading that the list of columns does not show."""
    for role in ("user", "session"):
        if "0" in schema.placeholders.get(role, ()) and "0" not in settings.anonymous_ids:
            yield f"The {role} id 0 has far more rows than any other, and is treated as missing."
    if schema.forward_fill:
        key_column = schema.forward_fill.key_column
        yield f"Fields that are only on the first row of each {key_column} apply to all its rows."
    if schema.list_fallback_columns:
        fallback_column = schema.list_fallback_columns["item"]
        yield f"Where {schema.roles['item']} is empty, the items are those of {fallback_column}."
    if schema.matrix:
        yield "Each column of flags or counts is an item, and a row holds the items that it marks."


def _add_drop_rules(
    schema: LogSchema,
    assignment: RoleAssignment,
    row_locations: IntArray,
    list_fields: set[str],
    settings: Settings,
) -> LogSchema:
    """Return the schema with the rules for rows that show no interest or reverse a purchase, and notes."""
    profile, roles = assignment.profile, schema.roles
    if not schema.preset:
        item_columns = [roles["item"], schema.list_fallback_columns.get("item", roles["item"])]
        type_rules, notes = infer_event_type_rules(assignment, item_columns, row_locations)
        schema = replace(schema, event_type_rules=type_rules, notes=(*schema.notes, *notes))
    if settings.drop_negative_feedback:
        feedback_rules, notes = infer_feedback_rules(profile, roles, schema.has_baskets)
        schema = replace(schema, feedback_rules=feedback_rules, notes=(*schema.notes, *notes))
    if settings.drop_cancellations:
        cancellation_rules, notes = infer_cancellation_rules(profile, roles.values())
        schema = replace(schema, cancellation_rules=cancellation_rules, notes=(*schema.notes, *notes))
    # A list is flattened only for its items, so a rule must not demand one of its fields.
    rule_columns = [*schema.event_type_rules.secondary_columns, *schema.feedback_rules.columns]
    nested_columns = [name for name in rule_columns if "." in name and name not in list_fields]
    return replace(schema, nested_columns=(*schema.nested_columns, *nested_columns))


def _find_nested_where_columns(
    profile: ColumnProfile, top_level_names: list[str], condition: str
) -> tuple[str, ...]:
    """Return the nested fields whose names occur in the text of the `where` condition."""
    normalized_condition = normalize_column_name(condition).replace('"', "")
    return tuple(
        name
        for name in profile.column_names
        if name not in top_level_names and normalize_column_name(name) in normalized_condition
    )


def _is_basket_key(session_column: str, forward_fill: ForwardFillSpec | None) -> bool:
    """Return whether the session column is named as a basket, or is an unnamed key of order lines."""
    if is_basket_column(session_column):
        return True
    is_group_key = forward_fill is not None and forward_fill.key_column == session_column
    return is_group_key and not rank_columns_for_role("session", [session_column])


def _infer_placeholders(
    profile: ColumnProfile, role: str, roles: dict[str, str], settings: Settings
) -> tuple[str, ...]:
    """Return the values of a role's column that mean "missing"."""
    if role == "item":
        return tuple(
            word for word in MISSING_ITEM_IDS if not profile.has_similar_codes(roles[role], word.upper())
        )
    if role == "event_id":
        return (*ANONYMOUS_IDS, "0")
    if role in ("user", "session"):
        zero_ids = _ZERO_IDS if _is_zero_anonymous(profile, role, roles) else ()
        return (*ANONYMOUS_IDS, *settings.anonymous_ids, *zero_ids)
    return ()


def _is_zero_anonymous(profile: ColumnProfile, role: str, roles: dict[str, str]) -> bool:
    """Return whether the user or session id 0 means "missing", as where all guests are customer 0."""
    ids = profile.get_text(roles[role])
    zero_ids = pa.array(_ZERO_IDS)
    distinct_ids, counts = pc.value_counts(ids.drop_null()).flatten()
    row_counts = counts.to_numpy()
    is_zero = np.asarray(pc.is_in(distinct_ids, zero_ids))
    if len(row_counts) > MIN_PROFILE_ROWS / 2:
        zero_row_count = row_counts[is_zero].sum()
        is_outlier = zero_row_count > _MIN_GUEST_ROW_RATIO * row_counts[~is_zero].max()
        if is_outlier and zero_row_count / row_counts.sum() > _MIN_GUEST_ROW_FRACTION:
            zero_row_indices = np.flatnonzero(np.asarray(pc.is_in(ids, zero_ids)))
            run_count = 1 + np.count_nonzero(np.diff(zero_row_indices) > 1)
            return bool(run_count >= _MIN_GUEST_RUNS)
    # A session id that is 0 for several users was never set. Their times then define the sessions.
    is_always_zero = len(row_counts) > 0 and bool(is_zero.all())
    if role == "session" and is_always_zero and {"user", "time"} <= roles.keys():
        return profile.count_distinct(roles["user"]) > 1
    return False


def _find_date_column(
    profile: ColumnProfile, time_column: str | None, composite_date: str | None
) -> str | None:
    """Return the one column of dates that completes a column of times of day, if there is one."""
    if time_column is None or not profile.is_time_of_day_column(time_column):
        return None
    if composite_date:
        return composite_date
    names = [
        name
        for name in profile.column_names
        if normalize_column_name(name).endswith(("date", "day")) and name != time_column
    ]
    if len(names) > 1:
        names = list(filter(profile.is_time_column, names))
        # "Order Time" belongs with "Order Date", and not with "Ship Date".
        prefix_words = tokenize_column_name(time_column)[:-1]
        names = [name for name in names if tokenize_column_name(name)[:-1] == prefix_words] or names
    return names[0] if len(names) == 1 else None


def _find_tie_break_columns(profile: ColumnProfile, roles: dict[str, str]) -> tuple[str, ...]:
    """Return the columns that order events with equal times: GA4's, or else the first sequence number."""
    if "time" not in roles:
        return ()
    ga4_columns = tuple(
        name
        for ga4_name in _GA4_TIE_BREAK_COLUMNS
        for name in profile.column_names
        if normalize_column_name(name) == ga4_name
    )
    if ga4_columns:
        return ga4_columns
    for name in profile.column_names:
        is_sequence_name = re.fullmatch(_SEQUENCE_COLUMN_PATTERN, " ".join(tokenize_column_name(name)))
        if (
            is_sequence_name
            and name not in roles.values()
            and profile.compute_match_rate(name, r"^\d+$") == 1
        ):
            return (name,)
    return ()


def _validate_time_precision(table: pa.Table, time_column: str, profile: ColumnProfile) -> None:
    """Raise DataError if all epoch times are exact in float32, whose steps there are minutes apart."""
    is_float32 = time_column in table.column_names and table[time_column].type == pa.float32()
    has_epoch_times = (
        profile.count_distinct(time_column) >= MIN_PROFILE_ROWS
        and profile.compute_match_rate(time_column, r"^\d{9,19}(\.0)?$") == 1
    )
    if not is_float32 and not has_epoch_times:
        return
    times = pc.unique(profile.get_text(time_column).drop_null()).cast(pa.float64()).to_numpy()
    if not len(times) or times.min() <= _MAX_EXACT_FLOAT32_INTEGER:
        return
    # Midnights are multiples of 128 seconds, so dates are exact in float32 without having been rounded.
    has_time_of_day = (times % _SECONDS_PER_DAY).any()
    if has_time_of_day and (times == times.astype(np.float32)).all():
        raise DataError(
            f"The times in {time_column!r} were stored as float32, which rounds them to steps of "
            f"{np.spacing(np.float32(times.max())):,.0f} and loses the order of events. "
            "Export them as integers, 64-bit floats or timestamps."
        )


def _validate_source_columns(log: LogReader, roles: dict[str, str]) -> None:
    """Raise DataError if a source lacks a required column that another source has."""
    log_keys = set(map(normalize_column_name, log.columns))
    for source in log.sources:
        if not source.columns:  # A corrupt file, which reading reports.
            continue
        missing_keys = log_keys - set(map(normalize_column_name, (*source.columns, *source.partitions)))
        for role_group in _REQUIRED_ROLE_GROUPS:
            names = [roles[role] for role in role_group if role in roles]
            if names and missing_keys >= set(map(normalize_column_name, names)):
                raise DataError(
                    f"{source.name} lacks the column {names[0]!r}, which other files of the log have. "
                    f"It has {format_names(source.columns)}. Fix it, or exclude it with a glob."
                )
