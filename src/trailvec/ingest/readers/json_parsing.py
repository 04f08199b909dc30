"""Parse JSON objects into a table with DuckDB. Scalars become text, so no id passes through a float."""

import json
import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trailvec import sql
from trailvec.data.ragged import BoolArray
from trailvec.ingest.readers.conversion import is_list_type

MAX_JSON_DEPTH = 24
"""Nesting levels that are parsed. Deeper values become null, since they could overflow a parser's stack."""
_TOKEN_PATTERN = r'(?s)"(?:[^"\\]|\\.)*"|[^"\[\]{}]+|.'
"""Matches a string, a run without quotes and brackets, or one other character."""
_BRACKET_TO_BRACE_BIT = 0x20
"""Setting this bit maps the ASCII codes of [ and ] to those of { and }."""

type _Structure = str | list[_Structure] | dict[str, _Structure]
"""DuckDB's description of a JSON value: the value's nesting, with a type name for each scalar."""


def parse_json_objects(connection: sql.DuckDBConnection, lines: pa.Array) -> tuple[pa.Table, BoolArray]:
    """Parse the lines that are JSON objects.

    Args:
        connection: Runs the parsing queries.
        lines: One JSON text each; strings without nulls.

    Returns:
        A table with a row for each object and a column for each key, in which every scalar is text; and
        whether each line is an object, with shape (len(lines),). Without any key, the table is empty.
    """
    line_table = pa.table({"line": _limit_depth(lines)})
    summary = sql.run_query(connection, "json_structure", {"lines": line_table})
    is_object = np.asarray(summary["is_object"][0].values)
    structure = _replace_scalar_types(json.loads(summary["structure"][0].as_py()))
    if not isinstance(structure, dict):
        return pa.table({}), is_object
    result = sql.run_query(
        connection, "json_records", {"lines": line_table.filter(is_object)}, structure=json.dumps(structure)
    )
    records = _decode_scalars(result["record"].combine_chunks())
    return pa.Table.from_struct_array(records), is_object


def _limit_depth(lines: pa.Array) -> pa.Array:
    """Return the lines with null for every value that is nested deeper than MAX_JSON_DEPTH."""
    may_be_deep = _mask_deep_lines(lines)
    if not may_be_deep.any():
        return lines
    truncated_lines = pa.array(map(_truncate_nesting, lines.filter(may_be_deep).to_pylist()), pa.string())
    return pc.replace_with_mask(lines, may_be_deep, truncated_lines)


def _mask_deep_lines(lines: pa.Array) -> BoolArray:
    """Return whether each line's brackets nest deeper than MAX_JSON_DEPTH, those in strings included."""
    is_deep = np.zeros(len(lines), bool)
    lengths = pc.binary_length(lines).to_numpy()
    long_indices = np.flatnonzero(lengths > 2 * MAX_JSON_DEPTH)
    if not len(long_indices):
        return is_deep
    long_lengths = lengths[long_indices]
    line_ends = np.cumsum(long_lengths)
    text_bytes = np.frombuffer(lines.take(long_indices).buffers()[2], np.uint8)[: line_ends[-1]]
    characters = text_bytes | _BRACKET_TO_BRACE_BIT
    brace_positions = np.flatnonzero((characters == ord("{")) | (characters == ord("}")))
    depth_changes = np.where(characters[brace_positions] == ord("{"), 1, -1)
    running_depths = np.append(0, np.cumsum(depth_changes))
    depths_at_line_start = running_depths[np.searchsorted(brace_positions, line_ends - long_lengths)]
    brace_line_indices = np.searchsorted(line_ends, brace_positions, side="right")
    depths = running_depths[1:] - depths_at_line_start[brace_line_indices]
    is_deep[long_indices[brace_line_indices[depths > MAX_JSON_DEPTH]]] = True
    return is_deep


def _truncate_nesting(line: str) -> str:
    """Return one JSON text with null for each object or array below MAX_JSON_DEPTH."""
    retained_tokens = []
    depth = 0
    for token in re.findall(_TOKEN_PATTERN, line):
        is_opening = token in ("[", "{")
        if is_opening:
            depth += 1
        if depth <= MAX_JSON_DEPTH:
            retained_tokens.append(token)
        elif is_opening and depth == MAX_JSON_DEPTH + 1:
            retained_tokens.append("null")
        if token in ("]", "}"):
            depth -= 1
    return "".join(retained_tokens)


def _replace_scalar_types(structure: _Structure) -> _Structure:
    """Return the structure with the type JSON for each scalar, and without empty keys."""
    if isinstance(structure, dict) and any(structure):
        return {key: _replace_scalar_types(value) for key, value in structure.items() if key}
    if isinstance(structure, list):
        return [_replace_scalar_types(structure[0])]
    return "JSON"


def _decode_scalars(values: pa.Array) -> pa.Array:
    """Return JSON scalars as text, at any depth: the string "7.0" is unchanged, and the number 7.0 is 7."""
    if pa.types.is_struct(values.type):
        fields = [_decode_scalars(field) for field in values.flatten()]
        return pa.StructArray.from_arrays(fields, values.type.names, mask=values.is_null())
    if is_list_type(values.type):
        return pa.ListArray.from_arrays(values.offsets, _decode_scalars(values.values), mask=values.is_null())
    encoded = values.dictionary_encode()
    literals = encoded.dictionary
    is_string = pc.starts_with(literals, '"')
    texts = pc.if_else(pc.ends_with(literals, ".0"), pc.utf8_slice_codeunits(literals, 0, -2), literals)
    texts = pc.if_else(pc.equal(literals, "NaN"), None, texts)
    texts = pc.if_else(is_string, pc.utf8_slice_codeunits(literals, 1, -1), texts)
    has_escape = pc.and_(is_string, pc.match_substring(literals, "\\"))
    unescaped_texts = pa.array(map(json.loads, literals.filter(has_escape).to_pylist()), pa.string())
    return pc.replace_with_mask(texts, has_escape, unescaped_texts).take(encoded.indices)
