"""The result of schema inference, and its application to a chunk: flat rows, with one item in each."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.compute as pc

from trailvec import sql
from trailvec.ingest.readers.conversion import cast_to_text, is_list_type, to_contiguous_array
from trailvec.ingest.readers.forward_fill import ForwardFillSpec
from trailvec.ingest.readers.log_reader import LogChunk, LogReader
from trailvec.ingest.schema_inference import unnesting
from trailvec.ingest.schema_inference.composite_columns import CompositeColumn, append_composite_columns
from trailvec.ingest.schema_inference.event_columns import EventTypeRules
from trailvec.ingest.schema_inference.feedback import FeedbackRules
from trailvec.ingest.schema_inference.item_matrix import ItemMatrix
from trailvec.ingest.schema_inference.presets import PRESETS, apply_preset
from trailvec.ingest.schema_inference.value_rules import ValueRule
from trailvec.settings.column_names import normalize_column_name

_TIME_SCAN_CHUNK_BYTES = 4 * 2**20


@dataclass(frozen=True)
class LogSchema:
    """Everything that is inferred from the sample. Given this, a chunk's events depend on no other chunk.

    Attributes:
        preset: The name of the preset that applies, if any.
        roles: The column of each role that has one. A nested field's name is a dotted path.
        forward_fill: How to fill fields that are only on the first row of each order, if the log has them.
        nested_columns: Nested fields that the `where` setting or a rule refers to.
        list_fallback_columns: For the item and label roles, the field of a list of records that is used
            where a row's own column is empty.
        item_separator: Set if item cells hold lists as text: their separator, or "" for bracketed lists.
        date_column: The column of dates, if the time column holds only the time of day.
        tie_break_columns: The columns that number events with equal times, the most significant first.
        placeholders: For each role, the values that mean "missing".
        cancellation_rules: The rules that identify rows which reverse a purchase.
        feedback_rules: The rules that identify rows which are labelled 0, disliked or the like.
        event_type_rules: What decides, besides the event column, whether a row's type shows interest.
        matrix: The layout of a log that has a column for each item.
        composite_columns: The columns of `roles`, or `date_column`, that are assembled from several.
        has_baskets: Whether the session column identifies orders, invoices or the like.
        notes: Inferences to report to the user.
    """

    preset: str | None
    roles: dict[str, str]
    forward_fill: ForwardFillSpec | None = None
    nested_columns: tuple[str, ...] = ()
    list_fallback_columns: dict[str, str] = field(default_factory=dict)
    item_separator: str | None = None
    date_column: str | None = None
    tie_break_columns: tuple[str, ...] = ()
    placeholders: dict[str, tuple[str, ...]] = field(default_factory=dict)
    cancellation_rules: tuple[ValueRule, ...] = ()
    feedback_rules: FeedbackRules = field(default_factory=FeedbackRules)
    event_type_rules: EventTypeRules = field(default_factory=EventTypeRules)
    matrix: ItemMatrix | None = None
    composite_columns: tuple[CompositeColumn, ...] = ()
    has_baskets: bool = False
    notes: tuple[str, ...] = ()

    @property
    def has_composite_time(self) -> bool:
        """Whether times are assembled from two columns, so that the `time` setting cannot name them."""
        return self.date_column is not None or self.roles.get("time") == PRESETS["diginetica"].roles["time"]

    @property
    def display_columns(self) -> dict[str, str]:
        """The column of each role as the ingestion report shows it, such as "Date + Time"."""
        if self.date_column is None:
            return dict(self.roles)
        return self.roles | {"time": f"{self.date_column} + {self.roles['time']}"}

    def fill_chunks(self, chunks: Iterator[LogChunk]) -> Iterator[LogChunk]:
        """Return the consecutive `chunks` with `forward_fill` applied, if it is set."""
        return self.forward_fill.fill_chunks(chunks) if self.forward_fill else chunks

    def flatten_chunk(self, connection: sql.DuckDBConnection, chunk: LogChunk) -> LogChunk:
        """Return the chunk with one item in each row, and with every column that the schema names.

        Args:
            connection: Runs the reshaping queries.
            chunk: Rows from `fill_chunks`.
        """
        composite_names = [composite.name for composite in self.composite_columns]
        required_names = [
            *(name for name in self.roles.values() if name not in composite_names),
            *(name for composite in self.composite_columns for name in composite.parts),
            *self.list_fallback_columns.values(),
            *self.nested_columns,
            *self.tie_break_columns,
        ]

        def has_required_field(name: str, values: pa.Array) -> bool:
            return any(is_field_of(required_name, name) for required_name in required_names)

        table, row_locations = unnesting.flatten_nested_columns(
            connection,
            self.matrix.collect_items(chunk) if self.matrix else apply_preset(connection, chunk, self.preset),
            has_required_field,
            item_column=self.roles["item"] if self.list_fallback_columns else None,
        )
        table = append_composite_columns(_ensure_columns(table, required_names), self.composite_columns)
        for role, fallback_name in self.list_fallback_columns.items():
            name = self.roles[role]
            values = cast_to_text(table[name], name, is_id=role == "item")
            fallback_values = cast_to_text(table[fallback_name], fallback_name, is_id=role == "item")
            table = table.set_column(
                table.column_names.index(name), name, pc.coalesce(values, fallback_values)
            )
        return self.explode_items(connection, LogChunk(table, row_locations))

    def explode_items(self, connection: sql.DuckDBConnection, chunk: LogChunk) -> LogChunk:
        """Return the chunk with a row for each item if its item column holds lists, and else unchanged.

        Args:
            connection: Runs the query that parses lists from text.
            chunk: Rows whose nested columns are flattened.
        """
        item_column = self.roles["item"]
        if item_column not in chunk.table.column_names:
            return chunk
        item_lists = chunk.table[item_column]
        if self.item_separator is not None and not is_list_type(item_lists.type):
            cells = cast_to_text(item_lists, item_column)
            item_lists = unnesting.parse_list_cells(connection, cells, self.item_separator)
        if not is_list_type(item_lists.type):
            return chunk
        table = chunk.table.drop_columns(item_column)
        # During inference only the item role is known, so any column may be a parallel list.
        is_only_role = len(self.roles) == 1
        parallel_columns = [
            name for name in table.column_names if is_only_role or name in self.roles.values()
        ]
        exploded, items = unnesting.explode_lists(
            LogChunk(table, chunk.row_locations), to_contiguous_array(item_lists), parallel_columns
        )
        return LogChunk(exploded.table.append_column(item_column, items), exploded.row_locations)

    def extract_times(self, table: pa.Table) -> pa.Array:
        """Return the unparsed times of a flattened `table`, joined to their dates if those are separate."""
        times = to_contiguous_array(table[self.roles["time"]])
        if not self.date_column:
            return times
        dates = cast_to_text(table[self.date_column], self.date_column)
        dates = pc.replace_substring_regex(dates, r"[ T]00:00:00[.0]*Z?$", "")
        return pc.binary_join_element_wise(dates, cast_to_text(times, self.roles["time"]), " ")

    def make_time_scanner(
        self, connection: sql.DuckDBConnection, log: LogReader
    ) -> Callable[[], Iterator[pa.Array]]:
        """Return a function that yields the unparsed times of all of `log`, flattened on `connection`."""

        def scan_times() -> Iterator[pa.Array]:
            for chunk in self.fill_chunks(log.iter_chunks(_TIME_SCAN_CHUNK_BYTES)):
                yield self.extract_times(self.flatten_chunk(connection, chunk).table)

        return scan_times

    def extract_tie_break_keys(self, table: pa.Table) -> list[pa.Array]:
        """Return each of `tie_break_columns` of a flattened `table` as int64, in order.

        A value that is not a non-negative integer is null.
        """
        keys = []
        for name in self.tie_break_columns:
            texts = cast_to_text(table[name], name, is_id=False)
            is_integer = pc.match_substring_regex(texts, r"^\d{1,18}$")
            keys.append(pc.if_else(is_integer, texts, None).cast(pa.int64()))
        return keys


def is_field_of(path: str, column_name: str) -> bool:
    """Return whether the dotted `path` names a field inside the column `column_name`, ignoring case."""
    return normalize_column_name(path).startswith(f"{normalize_column_name(column_name)}.")


def _ensure_columns(table: pa.Table, required_names: list[str]) -> pa.Table:
    """Return the table with each required column in exactly that spelling, and null if it is missing."""
    names_by_key = {normalize_column_name(name): name for name in required_names}
    table = table.rename_columns(
        [
            name if name in required_names else names_by_key.get(normalize_column_name(name), name)
            for name in table.column_names
        ]
    )
    for name in required_names:
        if name not in table.column_names:  # No record of this chunk has the nested field.
            table = table.append_column(name, pa.nulls(len(table), pa.string()))
    return table
