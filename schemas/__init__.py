"""Validate the tables that pass between pipeline stages against their pandera schemas, in batches."""

import os
from collections.abc import Iterable

import pyarrow as pa

from trailvec.errors import DataError

# Unless this is set, importing pandera sets it to 1, and Arrow then drops every datetime's UTC offset.
os.environ.setdefault("PYARROW_IGNORE_TIMEZONE", "")

from pandera.config import config_context
from pandera.errors import SchemaErrors
from pandera.pyarrow import DataFrameSchema

from trailvec.schemas.tables import MAX_ID_BYTES, SCHEMAS, build_sessions_schema

__all__ = ["MAX_ID_BYTES", "validate_sessions", "validate_table"]

VALIDATION_BATCH_SIZE = 4_000_000
"""Rows validated at a time, which bounds the memory of pandera's intermediate columns."""
MAX_REPORTED_FAILURES = 3
"""Failure cases quoted in an error message."""


def validate_table(name: str, rows: pa.Table | Iterable[pa.Table | pa.RecordBatch]) -> None:
    """Raise DataError unless the rows satisfy a schema.

    Args:
        name: A key of `tables.SCHEMAS`.
        rows: One table, or its batches. Uniqueness is checked only within a batch.
    """
    batches = [rows] if isinstance(rows, pa.Table | pa.RecordBatch) else rows
    for batch in batches:
        _validate_batch(name, SCHEMAS[name], pa.table(batch))


def validate_sessions(rows: pa.Table, since: int | None, cutoff: int | None) -> None:
    """Raise DataError unless a shard's sessionized events satisfy `build_sessions_schema(since, cutoff)`."""
    _validate_batch("sessions", build_sessions_schema(since, cutoff), rows)


def _validate_batch(name: str, schema: DataFrameSchema, table: pa.Table) -> None:
    # An empty table is validated too, for its columns and their types.
    for start in range(0, max(len(table), 1), VALIDATION_BATCH_SIZE):
        try:
            # PANDERA_VALIDATION_ENABLED could otherwise disable validation silently.
            with config_context(validation_enabled=True):
                schema.validate(table.slice(start, VALIDATION_BATCH_SIZE), lazy=True)
        except SchemaErrors as error:
            failures = pa.table(error.failure_cases).slice(0, MAX_REPORTED_FAILURES).to_pylist()
            details = "; ".join(
                f"{failure['column'] or 'a row'} fails {failure['check']} ({failure['failure_case']})"
                for failure in failures
            )
            raise DataError(f"The {name} table violates its schema: {details}.") from None
