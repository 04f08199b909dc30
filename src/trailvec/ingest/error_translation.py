"""Translate the disk's, DuckDB's and Arrow's errors during ingestion into errors that state a remedy."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import duckdb
import pyarrow as pa

from trailvec import sql
from trailvec.errors import DataError, SettingsError, StoreError


@contextmanager
def translate_ingest_errors() -> Iterator[None]:
    """Translate the library errors that the block raises.

    Raises:
        SettingsError: Memory ran out.
        StoreError: A write failed. Readers translate their own errors, so an OSError here is about output.
        DataError: DuckDB or Arrow rejected the log's values.
    """
    try:
        yield
    except (MemoryError, duckdb.OutOfMemoryException) as error:
        raise SettingsError("Ingesting the log ran out of memory. Raise memory_limit.") from error
    except (OSError, duckdb.IOException) as error:
        error_number = getattr(error, "errno", None)
        cause = f"{os.strerror(error_number)}." if error_number else sql.summarize_error(error)
        raise StoreError(
            f"Cannot write the ingested log: {cause} Free disk space, or name another store."
        ) from error
    except (duckdb.Error, pa.ArrowException) as error:
        raise DataError(f"The log holds values that cannot be read: {sql.summarize_error(error)}") from error
