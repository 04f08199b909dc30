"""The interface of top-k search."""

from typing import Protocol

from trailvec.data.ragged import BoolArray, FloatArray
from trailvec.ranking.search.adjustments import SparseScores
from trailvec.ranking.search.top_k import TopK


class Searcher(Protocol):
    """Ranks a fixed set of items by `query @ key + bias + adjustment`."""

    def search_top_k(
        self,
        queries: FloatArray,
        k: int,
        *,
        adjustments: SparseScores | None = None,
        allowed: BoolArray | None = None,
        threads: int | None = None,
    ) -> TopK:
        """Return the k best items for each query. Ties go to the lower item index.

        A (query, item) pair has the same score in every implementation, batch and filter.

        Args:
            queries: float32 [query, dim].
            k: Slots per query.
            adjustments: Added to the scores of single pairs. A value of -inf excludes its pair.
            allowed: bool [item], the items that may be returned. None allows all.
            threads: Threads for batches of queries. None uses every CPU.
        """
        ...
