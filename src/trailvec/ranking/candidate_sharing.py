"""Lets several rankers share the candidates and features of the same queries, as in an evaluation."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

from trailvec.data.ragged import IntArray
from trailvec.ranking.candidate_set import CandidateSet, QueryBatch
from trailvec.ranking.candidates import collect_candidates

_shared_sets: ContextVar[dict[object, CandidateSet] | None] = ContextVar("shared_sets", default=None)


@contextmanager
def share_candidates() -> Iterator[None]:
    """Retain the candidate sets that the calling thread generates, with their features, until the block ends.

    The lists are the same as without it. The block should rank only a few batches of queries.
    """
    token = _shared_sets.set({})
    try:
        yield
    finally:
        _shared_sets.reset(token)


def get_or_collect_candidates(batch: QueryBatch, sizes: Mapping[str, int]) -> CandidateSet:
    """Return `collect_candidates(batch, sizes)`. Within `share_candidates`, an equal call reuses it."""
    shared_sets = _shared_sets.get()
    if shared_sets is None:
        return collect_candidates(batch, sizes)
    queries = batch.queries
    arrays: list[IntArray | None] = [queries.items.values, queries.items.offsets]
    if queries.session_numbers is not None:
        # A history's sources read its details. A session's are read only by features that declare it.
        arrays += [queries.session_numbers, queries.times, queries.event_type_codes]
    contents = (None if array is None else array.tobytes() for array in arrays)
    key = (batch.tables, batch.base, batch.exact, *sizes.items(), *contents)
    if key not in shared_sets:
        shared_sets[key] = collect_candidates(batch, sizes)
    return shared_sets[key].with_event_details(queries)
