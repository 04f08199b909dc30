"""The type of a catalogue column, which is inferred once and stored in its Arrow field's metadata."""

import json
from typing import NamedTuple

import pyarrow as pa
lazy import pyarrow.compute as pc

from trailvec.settings.catalog import ColumnType

_METADATA_KEY = b"trailvec"


class ColumnSpec(NamedTuple):
    """How a catalogue column is interpreted.

    Attributes:
        type: The column's type.
        ambiguity: If it holds numbers that cannot be compared, a message with the cause and the remedy.
        warning: A message, if it is a number and some values with digits are not.
        is_parent: Whether its values name each item's parent.
    """

    type: ColumnType
    ambiguity: str | None = None
    warning: str | None = None
    is_parent: bool = False

    @classmethod
    def from_field(cls, field: pa.Field) -> ColumnSpec | None:
        """Return the spec that `to_field` stored in `field`, or None."""
        stored_json = (field.metadata or {}).get(_METADATA_KEY)
        return None if stored_json is None else cls(**json.loads(stored_json))

    def to_field(self, name: str, dtype: pa.DataType) -> pa.Field:
        """Return a field of this `name` and `dtype` that holds the spec."""
        return pa.field(name, dtype, metadata={_METADATA_KEY: json.dumps(self._asdict())})


def normalize_values(texts: pa.Array) -> pa.Array:
    """Return the keys by which `texts` are matched: without case, outer spaces or Unicode variants."""
    # Upper case comes first, because a letter such as sigma has two lower-case forms.
    return pc.utf8_lower(pc.utf8_upper(pc.utf8_normalize(pc.utf8_trim_whitespace(texts), "NFKD")))
