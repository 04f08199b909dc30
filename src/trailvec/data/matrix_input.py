"""Reject a user-item matrix, or an array of event rows, that a caller passed as a list of sessions.

Both iterate like sessions, so their cell values or order ids would be learned as items.
"""

from itertools import pairwise
from numbers import Real
from typing import Any

import numpy as np

from trailvec.errors import DataError

_SAMPLE_CELL_COUNT = 200_000
"""Cells of the leading rows that are examined."""
_MAX_RATING_LEVELS = 11
"""Distinct values of a rating scale: 0 to 10, or 0 to 5 in half steps."""
_MIN_EVENT_ROW_COUNT = 10
"""Fewer rows than this give no evidence that a column identifies orders or users."""

_MATRIX_ADVICE = (
    "fit cannot learn from a user-item matrix, whose cells are not item ids. Pass a table with one row for "
    "each event, such as `rows, columns = matrix.nonzero()` and "
    '`fit(pandas.DataFrame({"basket": rows, "item": columns}))`, or a list of item ids for each session, '
    "padded with None if at all."
)
_EVENT_ROWS_ADVICE = (
    "sessions looks like rows of events, such as (order, item), whose first column would be learned as "
    "items. Pass the DataFrame itself, with its column names, or a list of item ids for each session."
)


def reject_matrix(sessions: Any) -> None:
    """Raise DataError if `sessions`, the first argument of `fit`, is a matrix or an array of event rows."""
    if hasattr(type(sessions), "nnz") or isinstance(sessions, np.matrix):
        raise DataError(_MATRIX_ADVICE)
    is_array = isinstance(sessions, np.ndarray)
    if is_array and sessions.dtype.names:
        raise DataError(_EVENT_ROWS_ADVICE)
    rows = _sample_rectangular_rows(sessions)
    if not rows:
        return
    if _has_matrix_values(rows, is_array):
        raise DataError(_MATRIX_ADVICE)
    if (is_array and len(rows[0]) == 2) or _has_key_column(rows, is_array):
        raise DataError(_EVENT_ROWS_ADVICE)


def _sample_rectangular_rows(sessions: Any) -> list[list[Any]]:
    """Return the leading rows if there are several, of one length above 1 and of scalars; otherwise []."""
    if not isinstance(sessions, list | tuple | np.ndarray) or getattr(sessions, "ndim", 1) == 0:
        return []
    if len(sessions) < 2 or not isinstance(sessions[0], list | tuple | np.ndarray) or len(sessions[0]) < 2:
        return []
    width = len(sessions[0])
    rows = []
    for row in sessions[: max(_SAMPLE_CELL_COUNT // width, _MIN_EVENT_ROW_COUNT)]:
        if not isinstance(row, list | tuple | np.ndarray) or len(row) != width:
            return []
        rows.append(row.tolist() if isinstance(row, np.ndarray) else list(row))
    cell_types = {type(cell) for row in rows for cell in row}
    return [] if any(cell_type.__hash__ is None for cell_type in cell_types) else rows


def _has_matrix_values(rows: list[list[Any]], is_array: bool) -> bool:
    """Return whether the cells are flags, counts, ratings or weights."""
    if not all(isinstance(cell, Real) for row in rows for cell in row):
        return False
    cells = np.array(rows, np.float64)
    is_missing = np.isnan(cells)
    levels = np.unique(cells[~is_missing])
    # Padding is at one end of a session, whereas unrated items are anywhere in a row.
    has_inner_gaps = (np.diff(is_missing, axis=1).sum(axis=1) > 1).any()
    is_rating_scale = len(levels) <= min(_MAX_RATING_LEVELS, cells.shape[1])
    return bool(
        (cells == 0).mean() > 0.5
        or set(levels) <= {0, 1}
        or (levels != np.floor(levels)).any()
        or (is_rating_scale and (is_array or has_inner_gaps))
    )


def _has_key_column(rows: list[list[Any]], is_array: bool) -> bool:
    """Return whether the first column holds ids that group distinct rows, as order or user ids do."""
    keys = [row[0] for row in rows]
    distinct_keys = set(keys)
    if len(rows) < _MIN_EVENT_ROW_COUNT or len(set(map(tuple, rows))) <= len(rows) / 2:
        return False
    run_count = 1 + sum(key != previous_key for previous_key, key in pairwise(keys))
    is_grouped = _MIN_EVENT_ROW_COUNT <= run_count <= 0.75 * len(rows)
    is_disjoint = distinct_keys.isdisjoint(cell for row in rows for cell in row[1:])
    return (is_grouped or is_disjoint) if is_array else (is_grouped and is_disjoint)
