"""The types that a query returns."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Lock
from typing import Any, Literal, NamedTuple, TypedDict, override

from trailvec.data.ragged import FloatArray, IntArray

_MIN_RESULTS_FOR_GC_PAUSE = 10_000
"""With fewer results, garbage collection takes negligible time."""
_GC_PAUSE_LOCK = Lock()


class Reason(TypedDict):
    """The strongest evidence for a result: its type, and the query item that it rests on, if any."""

    type: Literal["seen", "together", "similar", "weak", "trending", "unknown"]
    item: str | None


class Result(NamedTuple):
    """One entry of a ranked list. It unpacks as (item, score).

    Attributes:
        item: The item's id.
        score: Its score. Higher is better.
    """

    item: str
    score: float

    @property
    def source(self) -> str:
        """Where the score comes from: learned, inferred, fallback, trending or unknown."""
        return "learned"

    @property
    def fields(self) -> dict[str, Any] | None:
        """The item's label and attributes by name, if the query requested `fields`."""
        return None

    @property
    def reason(self) -> Reason | None:
        """The strongest evidence for the result, if the query requested `reasons`."""
        return None

    def to_dict(self) -> dict[str, Any]:
        """Return the item, score and source as JSON values."""
        return {"item": self.item, "score": self.score, "source": self.source}


class InferredResult(Result):
    """A result whose item has no events, and whose vector is inferred from the catalogue."""

    __slots__ = ()
    source = "inferred"


class FallbackResult(Result):
    """A result for an unknown or low-support query: a popular item, or one with similar attributes."""

    __slots__ = ()
    source = "fallback"


class TrendingResult(Result):
    """A recent best seller, scored by its fraction of the time-decayed target events."""

    __slots__ = ()
    source = "trending"


class UnknownResult(Result):
    """A supplied candidate that the model does not know."""

    __slots__ = ()
    source = "unknown"


RESULT_SOURCES = ("learned", "inferred", "fallback", "trending")
RESULT_CLASSES = (Result, InferredResult, FallbackResult, TrendingResult)
"""The class for each of RESULT_SOURCES."""


class DetailedResult(Result):
    """A result of any source with its `fields`, its `reason` or both, which are instance attributes."""

    source = "learned"
    fields: dict[str, Any] | None = None
    reason: Reason | None = None

    @classmethod
    def from_result(cls, result: Result, **details: Any) -> DetailedResult:
        """Return a copy of `result` with `details`, whose keys are fields and reason."""
        detailed_result = cls(*result)
        vars(detailed_result).update(source=result.source, **details)
        return detailed_result

    @override
    def to_dict(self) -> dict[str, Any]:
        """Return the item, score, source and details as JSON values."""
        return {"item": self.item, "score": self.score, **vars(self)}


class RankedLists(NamedTuple):
    """The ranked lists of a batch of queries. Each array has the shape [query_count, k].

    Attributes:
        item_indices: The items, best first. An empty slot holds -1.
        scores: Their float32 scores. An empty slot holds -inf.
        source_codes: Each slot's int8 index into `RESULT_SOURCES`.
    """

    item_indices: IntArray
    scores: FloatArray
    source_codes: IntArray


def to_dicts(results: list[Result]) -> list[dict[str, Any]]:
    """Return `to_dict` of each of `results`. Inlining it for plain results halves the time of a long list."""
    return [
        {"item": result[0], "score": result[1], "source": "learned"}
        if type(result) is Result
        else result.to_dict()
        for result in results
    ]


@contextmanager
def pause_garbage_collection(result_count: int) -> Iterator[None]:
    """Disable garbage collection while the block allocates many results.

    Results hold no reference cycles, and scanning millions of them takes longer than creating them.

    Args:
        result_count: The number of results that the block may allocate.
    """
    # Only the thread that disabled the collector enables it again, so threads cannot leave it disabled.
    if result_count < _MIN_RESULTS_FOR_GC_PAUSE or not _GC_PAUSE_LOCK.acquire(blocking=False):
        yield
        return
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()
        _GC_PAUSE_LOCK.release()
