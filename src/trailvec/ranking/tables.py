"""The model data that ranking reads: vectors, counts and learned arrays, all addressed by item index."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trailvec.data.ragged import FloatArray, IntArray, make_read_only
from trailvec.ranking.config import BaseScorerConfig
from trailvec.ranking.content import ItemContent
from trailvec.ranking.memoization import Cache, memoize, memoize_with_lock
from trailvec.ranking.product_types import ProductTypes
from trailvec.ranking.search.approximate import ApproximateIndex, FaissSearcher
from trailvec.ranking.search.exact import ExactSearcher
from trailvec.ranking.search.searcher import Searcher
from trailvec.ranking.search.spaces import EmbeddingSpace

type NamedArrays = Mapping[str, NDArray[Any]]

NEXT_VECTORS = "next_vectors"
"""The name of the learned array of vectors that are trained to predict the next item."""
_LOG_EPSILON = 1e-6
"""Keeps the logarithm of a decayed count finite."""


@dataclass(eq=False)
class RankingTables:
    """A model's tables for one list type. Learned items come first, by descending count, then inferred ones.

    Attributes:
        counts: [learned item], the number of events.
        arrays: The learners' arrays by name.
        space_factory: Builds the space of a named score. Rankers that use only counts need none.
        inferred_count: The number of inferred items.
        indexes: Approximate indexes of the spaces.
        content: The items' labels, attributes and embeddings.
        confidence: [inferred item], how well its content predicts a vector, from 0 to about 1.
        cache: The results of memoised functions of these tables.
    """

    counts: IntArray
    arrays: NamedArrays
    space_factory: Callable[[str], EmbeddingSpace] | None = None
    inferred_count: int = 0
    indexes: Iterable[ApproximateIndex] = ()
    content: ItemContent | None = None
    confidence: FloatArray | None = None
    cache: Cache = field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        self.arrays = {name: make_read_only(array) for name, array in self.arrays.items()}

    def __len__(self) -> int:
        return len(self.counts) + self.inferred_count

    @property
    def product_types(self) -> ProductTypes:
        """The items' types and prices. The tables must have `content`."""
        assert self.content is not None
        return self.content.product_types

    def has_arrays(self, names: Iterable[str]) -> bool:
        """Return whether all of `names` are in `arrays`."""
        return all(name in self.arrays for name in names)

    @memoize
    def get_item_values(self, name: str | None) -> FloatArray:
        """Return float32 [item]: the array `name`, or the counts for None. Inferred items get the median."""
        values = np.asarray(self.counts if name is None else self.arrays[name], np.float32)
        if not self.inferred_count:
            return values
        lower_median = np.sort(values)[(len(values) - 1) // 2]
        return np.pad(values, (0, self.inferred_count), constant_values=lower_median)

    def get_popularity_bias(self, base: BaseScorerConfig) -> FloatArray:
        """Return float32 [item], the term `popularity * log(count)` of the score that `base` defines."""
        return self._compute_popularity_bias(base.popularity, base.counts)

    @memoize
    def get_popularity_order(self, base: BaseScorerConfig) -> IntArray:
        """Return the item indices by descending popularity bias under `base`. Ties go to the lower index."""
        return np.argsort(-self.get_popularity_bias(base), kind="stable")

    @memoize_with_lock
    def get_space(self, score: str | None) -> EmbeddingSpace:
        """Return the read-only space of a named score. For None, every score in the space is 0."""
        if score is None or self.space_factory is None:
            zeros = make_read_only(np.zeros((len(self), 1), np.float32))
            return EmbeddingSpace(zeros, zeros)
        space = self.space_factory(score)
        keys = make_read_only(space.keys)
        queries = keys if space.queries is space.keys else make_read_only(space.queries)
        return EmbeddingSpace(queries, keys)

    def find_index(self, base: BaseScorerConfig) -> ApproximateIndex | None:
        """Return the index that has the score and popularity of `base`, or None."""
        for index in self.indexes:
            if (index.config.score, index.config.popularity) == (base.score, base.popularity):
                return index
        return None

    @memoize
    def get_searcher(self, base: BaseScorerConfig, exact: bool) -> Searcher:
        """Return a searcher by the score of `base`. It uses an index if there is one, unless `exact`."""
        keys = self.get_space(base.score).keys
        bias = self.get_popularity_bias(base) if base.popularity else None
        index = None if exact else self.find_index(base)
        return ExactSearcher(keys, bias) if index is None else FaissSearcher(index, keys, bias)

    @memoize
    def _compute_popularity_bias(self, popularity: float, counts_name: str | None) -> FloatArray:
        counts = self.get_item_values(counts_name).astype(np.float64)
        log_counts = np.log(np.maximum(counts, 1) if counts_name is None else counts + _LOG_EPSILON)
        return make_read_only((popularity * log_counts).astype(np.float32))
