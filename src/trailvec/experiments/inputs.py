"""Read impressions and the behaviour log through `ingest`, into memory-mapped tables of hashed ids."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trailvec import schemas, sql
from trailvec.data.placeholder_ids import ANONYMOUS_IDS
from trailvec.errors import DataError, SettingsError
from trailvec.experiments.definition import Experiment
from trailvec.experiments.impressions import ImpressionStore
from trailvec.experiments.revenue import RevenueExpression
from trailvec.ingest.normalization.normalizer import EventNormalizer
from trailvec.ingest.normalization.staged_log import WORKER_MEMORY_RATIO
from trailvec.ingest.normalization.staging import CHUNK_BYTES
from trailvec.ingest.readers.conversion import cast_to_text
from trailvec.ingest.readers.log_reader import LogChunk, LogReader, open_log
from trailvec.ingest.report import DROP_REASON_CODES
from trailvec.ingest.resources import get_worker_count, get_worker_memory, map_in_threads
from trailvec.ingest.schema_inference.inference import infer_log_schema
from trailvec.ingest.schema_inference.log_schema import LogSchema
from trailvec.ingest.schema_inference.placeholders import replace_placeholders
from trailvec.ingest.scratch import map_arrow_file, write_arrow_file
from trailvec.ingest.time_parsing import TimeParser
from trailvec.ingest.timestamps import to_day_numbers, to_microseconds
from trailvec.settings import Settings
from trailvec.settings.column_names import find_column, format_names, normalize_column_name
from trailvec.settings.log import LogSettings
from trailvec.utils.databases import is_database_url, split_table_fragment

_PURCHASE_TYPE_PATTERN = re.compile(
    r"(?!.*(start|begin|view|click|fail|updat|track))"
    r"(.*[\W_])?(purchased?|order(ed|s)?|buy|bought|transaction|sale|paid|conversion)([\W_].*)?"
    r"|checkout[\W_]completed?"
)
"""Matches "purchase" and "order completed", but not "add_to_cart" or "begin_order"."""
_BAD_ROW_REASONS = ("unreadable", "unreadable_time", "implausible_time", "unknown_variant")
"""The drop reasons that `max_bad_share` limits."""


class StagedRows(NamedTuple):
    """The usable rows of an input, and how many rows were "used" or dropped for each reason."""

    table: pa.Table
    row_counts: dict[str, int]


def stage_impressions(
    settings: Settings, name: str | None, experiments: list[Experiment], directory: Path
) -> tuple[StagedRows, Experiment | None]:
    """Return the rows of sql/experiment_impressions.sql, and the registry's experiment that they belong to.

    Args:
        settings: `impressions` locates the server's files, or a table that a site logged itself.
        name: The requested experiment, or None for the latest if the impressions have a column `experiment`.
        experiments: The model's experiments, oldest first.
        directory: Receives temporary files.
    """
    source, table_name = ImpressionStore.from_settings(settings).fetch_source(directory), None
    if is_database_url(source):
        source, table_name = split_table_fragment(source)
    reader_settings = LogSettings(timezone=settings.timezone, table=table_name)
    log = open_log(source, reader_settings)
    columns = _resolve_impression_columns(log.columns)
    if "experiment" in columns and not name and experiments:
        name = experiments[-1].name
    experiment = next((experiment for experiment in experiments if experiment.name == name), None)
    if name and not experiment and "experiment" not in columns:
        raise SettingsError(f"There is no experiment {name!r}. `trailvec experiment status` lists them.")
    cutoff = to_microseconds(settings.apply_timezone(settings.cutoff)) if settings.cutoff else None
    schema = LogSchema(None, {role: columns[role] for role in ("user", "item", "time")})
    experiment_names: set[str | None] = set()

    with sql.connect_shared_duckdb() as connection:
        time_parser = TimeParser(connection, reader_settings, schema.make_time_scanner(connection, log))

        def convert_chunk(chunk: LogChunk) -> pa.Table:
            table = chunk.table
            texts = {
                role: cast_to_text(table[columns[role]], columns[role])
                if role in columns
                else pa.repeat(pa.scalar(name, pa.string()), len(table))
                for role in ("user", "variant", "experiment")
            }
            experiment_names.update(pc.unique(texts["experiment"]).to_pylist())
            texts["user"] = replace_placeholders(texts["user"], (*ANONYMOUS_IDS, *settings.anonymous_ids))
            times = time_parser.parse_times(schema.extract_times(table))
            rows = pa.table({**texts, "time": times, "items": _to_item_lists(table, columns["item"])})
            return sql.run_query(
                connection, "experiment_impressions", {"chunk": rows}, experiment=name, cutoff=cutoff
            )

        rows = _stage_chunks("impressions", log, iter, convert_chunk, settings, directory)
    named_experiments = sorted(filter(None, experiment_names))
    if not name and len(named_experiments) > 1:
        raise SettingsError(
            f"The impressions belong to {format_names(named_experiments)}. Choose one with --experiment."
        )
    _validate_row_counts("impressions", rows.row_counts, log, settings)
    schemas.validate_table("experiment_impressions", rows.table)
    return rows, experiment


def stage_events(
    sources: Any,
    settings: Settings,
    revenue: str | None,
    target: tuple[str, ...],
    end_time: int | None,
    directory: Path,
) -> StagedRows:
    """Return the rows of sql/experiment_events.sql for a behaviour log.

    Args:
        sources: The log's paths, globs or URLs, or a table in memory.
        settings: How to read it. `event_types`, `since` and `lookback` select training data, and are ignored.
        revenue: The column or SQL expression of a purchase's amount, if any.
        target: The event types that are purchases. If it is empty, they are recognised by name.
        end_time: Events from this time on are dropped; microseconds since 1970 UTC, or None.
        directory: Receives temporary files.
    """
    settings = settings.with_changes(event_types=())
    log = open_log(sources, settings)
    event_types: set[str] = set()

    def is_purchase_type(event_type: str) -> bool:
        return event_type in target if target else bool(_PURCHASE_TYPE_PATTERN.fullmatch(event_type))

    with sql.connect_shared_duckdb() as connection:
        schema = infer_log_schema(connection, log, settings)
        for role in ("user", "time"):
            if role not in schema.roles:
                raise SettingsError(f"An analysis needs the log's {role} column. Name it with --{role}.")
        has_event_types = "event" in schema.roles
        expression = RevenueExpression.from_text(revenue, log.columns, schema) if revenue else None
        if expression:
            schema = replace(
                schema,
                nested_columns=(*schema.nested_columns, *expression.nested_columns),
                forward_fill=expression.exclude_from_fill(schema.forward_fill),
            )
        time_parser = TimeParser(connection, settings, schema.make_time_scanner(connection, log))
        source_names = [source.name for source in log.sources]
        normalizer = EventNormalizer(connection, schema, time_parser, settings, source_names)

        def convert_chunk(chunk: LogChunk) -> pa.Table:
            chunk = schema.flatten_chunk(connection, chunk)
            events, entries = normalizer.normalize_chunk(chunk)
            encoded_types = events["event_type"].combine_chunks()
            type_names = encoded_types.dictionary.to_pylist()
            event_types.update(type_names)
            type_mask = np.array([not has_event_types or is_purchase_type(name) for name in type_names])
            is_purchase = type_mask[encoded_types.indices.to_numpy()]
            times = events["time"].fill_null(0).to_numpy().clip(time_parser.min_time, time_parser.max_time)
            rows = {
                **{name: events[name] for name in ("user", "time", "reason", "content_hash")},
                "event_id": events["event_id"] if "event_id" in schema.roles else pa.nulls(len(events)),
                "item": entries["item"].take(events["entry_index"]),
                "is_date_only": to_day_numbers(times - 1, settings.timezone) != events["day"].to_numpy(),
                "has_purchase_type": is_purchase,
                "revenue": expression.evaluate_rows(connection, chunk, is_purchase)
                if expression
                else np.zeros(len(events)),
            }
            return sql.run_query(
                connection,
                "experiment_events",
                {"chunk": pa.table(rows)},
                end_time=end_time,
                reason_names=list(DROP_REASON_CODES),
                needs_amount=bool(expression) and not has_event_types,
                drop_cancellations=settings.drop_cancellations,
                drop_duplicates=settings.drop_duplicates,
            )

        rows = _stage_chunks("events", log, schema.fill_chunks, convert_chunk, settings, directory)
        _validate_row_counts("log", rows.row_counts, log, settings)
        if has_event_types and not any(map(is_purchase_type, event_types)):
            raise SettingsError(
                f"None of the log's event types is a purchase: {format_names(sorted(event_types))}. "
                "Name those that are with --target."
            )
    has_amounts = pc.any(pc.not_equal(rows.table["revenue"], 0)).as_py()
    if revenue and not has_amounts and pc.any(rows.table["is_purchase"]).as_py():
        raise SettingsError(f"The revenue {revenue!r} is blank or 0 in every purchase. Name another column.")
    return rows


def _resolve_impression_columns(column_names: list[str]) -> dict[str, str]:
    """Return the columns of the roles user, variant, item and time, and of experiment if there is one."""
    names_by_key = {normalize_column_name(name): name for name in column_names}
    columns = {}
    for role in ("user", "variant", "item", "time"):
        column = names_by_key.get(role) or (role != "variant" and find_column(role, column_names))
        if not column:
            raise DataError(
                f"The impressions have no column {role!r}. They need user, variant, item and time, and have "
                f"{format_names(column_names)}."
            )
        columns[role] = column
    if "experiment" in names_by_key:
        columns["experiment"] = names_by_key["experiment"]
    return columns


def _to_item_lists(table: pa.Table, column_name: str) -> pa.Array:
    """Return a column of ids, or of lists of ids, as lists of text."""
    values = table[column_name].combine_chunks()
    if not pa.types.is_nested(values.type):
        offsets = np.arange(len(values) + 1, dtype=np.int32)
        return pa.ListArray.from_arrays(offsets, cast_to_text(values, column_name))
    offsets = np.cumulative_sum(values.value_lengths().fill_null(0), dtype=np.int32, include_initial=True)
    return pa.ListArray.from_arrays(offsets, cast_to_text(values.flatten(), column_name))


def _stage_chunks(
    name: str,
    log: LogReader,
    fill_chunks: Callable[[Iterator[LogChunk]], Iterator[LogChunk]],
    convert_chunk: Callable[[LogChunk], pa.Table],
    settings: Settings,
    directory: Path,
) -> StagedRows:
    """Convert each chunk of log to rows with a `status`, count them by it, and map the "used" ones."""
    row_counts = Counter[str]()
    chunk_bytes = min(CHUNK_BYTES, get_worker_memory(settings) // WORKER_MEMORY_RATIO)
    chunks = fill_chunks(log.iter_chunks(chunk_bytes, lambda *_: row_counts.update(["unreadable"])))
    tables = []
    for chunk_index, rows in enumerate(map_in_threads(convert_chunk, chunks, get_worker_count(settings))):
        row_counts.update(
            {entry["values"]: entry["counts"] for entry in rows["status"].value_counts().tolist()}
        )
        path = directory / f"{name}-{chunk_index}.arrow"
        write_arrow_file(path, rows.drop_columns("status").filter(pc.equal(rows["status"], "used")))
        tables.append(map_arrow_file(path))
    return StagedRows(pa.concat_tables(tables) if tables else pa.table({}), dict(row_counts))


def _validate_row_counts(name: str, row_counts: dict[str, int], log: LogReader, settings: Settings) -> None:
    """Raise DataError if no row of an input is used, or more than `max_bad_share` of them are invalid."""
    description = ", ".join(f"{count:,} {reason}" for reason, count in row_counts.items()) or "none"
    bad_count = sum(row_counts.get(reason, 0) for reason in _BAD_ROW_REASONS)
    max_bad_count = max(settings.max_bad_share * sum(row_counts.values()), 1) if settings.max_bad_share else 0
    if bad_count > max_bad_count or log.lost_fraction > settings.max_bad_share:
        raise DataError(
            f"More than max_bad_share ({settings.max_bad_share:g}) of the {name} cannot be read. Its rows: "
            f"{description}. Every row needs a time, and an impression's variant is control or treatment."
        )
    if not row_counts.get("used"):
        raise DataError(f"No row of the {name} can be used. Its rows: {description}.")
