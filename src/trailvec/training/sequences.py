"""Select the sessions that one training uses, and index their items by descending frequency."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa

from trailvec.data.corpus import Corpus
from trailvec.data.histories import merge_short_sessions
from trailvec.data.ragged import (
    BoolArray,
    FloatArray,
    IntArray,
    RaggedArray,
    compute_offsets,
    compute_unique,
    make_read_only,
)
from trailvec.errors import DataError, SettingsError
from trailvec.settings import Settings
from trailvec.utils.jit import compile_nonallocating_kernel

_MAX_SESSION_POSITION = 65_535
_TARGET_PRIORITY = 1000
"""Added to the weight of a target event type, so that it outranks the others within a basket."""


class NoPairsError(DataError):
    """The sessions give no training pair."""

    def __init__(self) -> None:
        super().__init__(
            "There are no training pairs: no session keeps two events. Check the session and user columns, "
            "session_gap, min_count, subsample and the filters."
        )


@dataclass(frozen=True)
class TrainingSequences:
    """Sessions of two or more events. No value here depends on events outside the training period.

    Attributes:
        vocabulary: One row for each item, by descending count.
        tokens: int32 [events]. Each event's item index.
        offsets: int64 [sessions + 1]. Where each session starts.
        event_type_codes: uint16 [events], or empty if no setting needs event types.
        event_type_weights: float64 [event types]. From the `event_weights` setting.
        conversion_positions: int64, ascending. The positions of the conversion events.
        corpus_to_model_indices: int32 [corpus items]. Each corpus item's index here, or -1.
        is_recent: bool [sessions]. Which sessions have events that an update must train on.
        catalog: One row of attributes for each item, if there is a catalogue.
    """

    vocabulary: pa.Table
    tokens: IntArray
    offsets: IntArray
    event_type_codes: IntArray
    event_type_weights: FloatArray
    conversion_positions: IntArray
    corpus_to_model_indices: IntArray
    is_recent: BoolArray
    catalog: pa.Table | None = None

    @cached_property
    def counts(self) -> IntArray:
        """Each item's number of events, int64 [items]."""
        return np.array(self.vocabulary["count"], np.int64)

    def compute_session_positions(self) -> IntArray:
        """Return each event's index within its session, as uint16 [events], capped at 65,535."""
        session_positions = np.empty(len(self.tokens), np.uint16)
        _fill_session_positions(self.offsets, session_positions)
        return session_positions

    def take_event_type_codes(self, selection: IntArray | BoolArray) -> IntArray:
        """Return the codes of the events in `selection` (positions or a mask), or none if there are none."""
        return self.event_type_codes[selection] if len(self.event_type_codes) else self.event_type_codes

    def select_items(self, item_indices: IntArray) -> TrainingSequences:
        """Return the sequences with only the items at the ascending `item_indices`, reindexed."""
        if len(item_indices) == len(self.counts):
            return self
        # The extra element maps -1 to -1.
        new_indices = np.full(len(self.counts) + 1, -1, np.int32)
        new_indices[item_indices] = np.arange(len(item_indices))
        is_retained = new_indices[self.tokens] >= 0
        sessions = RaggedArray(new_indices[self.tokens], self.offsets).filter_values(is_retained)
        retained_conversions = self.conversion_positions[is_retained[self.conversion_positions]]
        return replace(
            self,
            vocabulary=self.vocabulary.take(item_indices),
            tokens=sessions.values,
            offsets=compute_unique(sessions.offsets),
            event_type_codes=self.take_event_type_codes(is_retained),
            conversion_positions=np.cumsum(is_retained)[retained_conversions] - 1,
            corpus_to_model_indices=new_indices[self.corpus_to_model_indices],
            is_recent=self.is_recent[sessions.lengths > 0],
            catalog=self.catalog and self.catalog.take(item_indices),
        )


def select_sequences(
    corpus: Corpus, settings: Settings, until: int | None = None, since: int | None = None
) -> TrainingSequences:
    """Return the sessions' events whose items reach `min_count` and share a session with another such event.

    Args:
        corpus: The sessions.
        settings: Supplies the task, `min_count` and the event type settings.
        until: Only events before this time are used. None means all events.
        since: Sessions with an event at or after this time are marked as recent. None marks none.

    Raises:
        NoPairsError: No session keeps two events.
        SettingsError: A setting names an event type that the corpus lacks.
    """
    is_recent = corpus.find_session_stops(since) < corpus.offsets[1:]
    if settings.resolved_task.query_type == "history":
        corpus, is_recent = merge_short_sessions(corpus, until, is_recent)
        until = None
    corpus_tokens = make_read_only(corpus.tokens)
    starts = make_read_only(corpus.offsets[:-1])
    stops = make_read_only(corpus.find_session_stops(until))

    counts = np.zeros(len(corpus.vocabulary), np.int64)
    is_paired = np.zeros(len(corpus.vocabulary), np.bool_)
    _count_items(corpus_tokens, starts, stops, settings.min_count, counts, is_paired)
    corpus_indices = np.flatnonzero(is_paired)
    corpus_indices = corpus_indices[np.argsort(-counts[corpus_indices], kind="stable")]
    model_indices = np.full(len(counts), -1, np.int32)
    model_indices[corpus_indices] = np.arange(len(corpus_indices))

    type_weights, conversion_code = _resolve_event_type_settings(corpus, settings)
    max_event_count = int(counts[corpus_indices].sum())
    corpus_codes: IntArray = np.empty(0, np.uint16)
    if corpus.kinds is not None and (settings.event_weights or settings.conversion or settings.target):
        corpus_codes = corpus.kinds
    tokens: IntArray = np.empty(max_event_count, np.int32)
    codes: IntArray = np.empty(max_event_count if len(corpus_codes) else 0, np.uint16)
    offsets: IntArray = np.zeros(len(starts) + 1, np.int64)
    corpus_codes = make_read_only(corpus_codes)
    session_count = _copy_sessions(
        corpus_tokens, corpus_codes, starts, stops, model_indices, tokens, codes, offsets, is_recent
    )
    offsets = offsets[: session_count + 1]
    tokens = tokens[: offsets[-1]]
    codes = codes[: offsets[-1]]
    is_recent = is_recent[:session_count]

    if not settings.resolved_task.is_ordered:
        priorities = type_weights + _TARGET_PRIORITY * corpus.mask_target_event_types(settings.target)
        tokens, codes, sizes = _deduplicate_baskets(tokens, codes, offsets, priorities, conversion_code)
        offsets = compute_offsets(sizes[sizes > 1])
        is_recent = is_recent[sizes > 1]
    if not len(tokens):
        raise NoPairsError

    vocabulary = corpus.vocabulary.take(corpus_indices)
    count_column = vocabulary.column_names.index("count")
    return TrainingSequences(
        vocabulary=vocabulary.set_column(count_column, "count", [counts[corpus_indices]]),
        tokens=tokens,
        offsets=offsets,
        event_type_codes=codes,
        event_type_weights=type_weights,
        conversion_positions=np.flatnonzero(codes == conversion_code),
        corpus_to_model_indices=model_indices,
        is_recent=is_recent,
        catalog=corpus.catalog and corpus.catalog.take(corpus_indices),
    )


def _resolve_event_type_settings(corpus: Corpus, settings: Settings) -> tuple[FloatArray, int]:
    """Return each event type's weight, and the code of the conversion event type or -1."""
    names = corpus.event_type_names
    for name in (*settings.event_weights, settings.conversion, *settings.target):
        if name and name not in names:
            raise SettingsError(
                f"event_weights, conversion or target names {name!r}, but the sessions' event types are: "
                f"{', '.join(names) or 'none'}. Correct the name, or check event and event_types."
            )
    weights = np.array([settings.event_weights.get(name, 1.0) for name in names] or [1.0])
    conversion_code = names.index(settings.conversion) if settings.conversion else -1
    return weights, conversion_code


def _deduplicate_baskets(
    tokens: IntArray, codes: IntArray, offsets: IntArray, priorities: FloatArray, conversion_code: int
) -> tuple[IntArray, IntArray, IntArray]:
    """Reduce each session to its distinct items, in index order, and drop those with only one.

    An item keeps the conversion event type if it has it, and otherwise its type of highest priority.

    Returns:
        The remaining tokens, their event type codes, and the number of distinct items of every session.
    """
    session_count = len(offsets) - 1
    pair_keys = np.repeat(np.arange(session_count) << 32, np.diff(offsets))
    pair_keys |= tokens
    if len(codes):
        order = np.lexsort((codes, -priorities[codes], codes != conversion_code, pair_keys))
        pair_keys = pair_keys[order]
        codes = codes[order]
    else:
        pair_keys.sort()
    is_retained = np.diff(pair_keys, prepend=-1) != 0
    sizes = np.bincount(pair_keys[is_retained] >> 32, minlength=session_count)
    is_retained &= np.repeat(sizes > 1, np.diff(offsets))
    if len(codes):
        codes = codes[is_retained]
    # The cast keeps the low 32 bits, which are the item index.
    return pair_keys[is_retained].astype(np.int32), codes, sizes


@compile_nonallocating_kernel
def _count_items(
    tokens: IntArray,
    starts: IntArray,
    stops: IntArray,
    min_count: int,
    counts: IntArray,
    is_paired: BoolArray,
) -> None:
    """Count each item's events, and mark the frequent items that share a session with a frequent item.

    Args:
        tokens: int32 [events]. Corpus item indices.
        starts: int64 [sessions]. Each session's first position.
        stops: int64 [sessions]. The end of each session's events in the period.
        min_count: The number of events that makes an item frequent.
        counts: int64 [corpus items] of zeros. Written.
        is_paired: bool [corpus items] of False. Written.
    """
    for session in range(len(starts)):
        for position in range(starts[session], stops[session]):
            counts[tokens[position]] += 1
    for session in range(len(starts)):
        first_item = -1
        for position in range(starts[session], stops[session]):
            item = tokens[position]
            if counts[item] < min_count:
                continue
            if first_item < 0:
                first_item = item
            else:
                is_paired[first_item] = is_paired[item] = True


@compile_nonallocating_kernel
def _copy_sessions(
    corpus_tokens: IntArray,
    corpus_codes: IntArray,
    starts: IntArray,
    stops: IntArray,
    model_indices: IntArray,
    tokens: IntArray,
    codes: IntArray,
    offsets: IntArray,
    is_recent: BoolArray,
) -> int:
    """Copy the sessions that have two events of the model's items, and return their number.

    Args:
        corpus_tokens: int32 [events]. Corpus item indices.
        corpus_codes: uint16 [events], or empty. Event type codes.
        starts: int64 [sessions]. Each session's first position.
        stops: int64 [sessions]. The end of each session's events in the period.
        model_indices: int32 [corpus items]. Each item's model index, or -1.
        tokens: int32 [events of the model's items]. Written: model item indices.
        codes: uint16, as long as `tokens` unless `corpus_codes` is empty. Written.
        offsets: int64 [sessions + 1] of zeros. Written: where each copied session starts.
        is_recent: bool [sessions]. Written: the copied sessions' flags are moved to the front.
    """
    session_count = 0
    for session in range(len(starts)):
        end = offsets[session_count]
        for position in range(starts[session], stops[session]):
            item = model_indices[corpus_tokens[position]]
            if item >= 0:
                tokens[end] = item
                if len(corpus_codes):
                    codes[end] = corpus_codes[position]
                end += 1
        if end - offsets[session_count] > 1:
            is_recent[session_count] = is_recent[session]
            session_count += 1
            offsets[session_count] = end
    return session_count


@compile_nonallocating_kernel
def _fill_session_positions(offsets: IntArray, session_positions: IntArray) -> None:
    """Write each event's index within its session to `session_positions` (uint16 [events])."""
    for session in range(len(offsets) - 1):
        for position in range(offsets[session], offsets[session + 1]):
            session_positions[position] = min(position - offsets[session], _MAX_SESSION_POSITION)
