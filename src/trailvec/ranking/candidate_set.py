"""The inputs of candidate sources (`QueryBatch`) and of features (`CandidateSet`)."""

from copy import copy
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from trailvec.data.queries import Queries
from trailvec.data.ragged import FloatArray, IntArray, RaggedArray
from trailvec.ranking.config import BaseScorerConfig
from trailvec.ranking.memoization import Cache
from trailvec.ranking.tables import RankingTables
from trailvec.ranking.vector_kernels import score_dense_pairs, sum_query_vectors


@dataclass(eq=False)
class QueryBatch:
    """Queries that are ranked together, and the values that derive from them.

    Attributes:
        tables: The model's tables.
        base: The ranker's base scorer.
        queries: The queries, none of them empty.
        exact: Whether to ignore approximate indexes.
        cache: The results of memoised functions of this batch.
    """

    tables: RankingTables
    base: BaseScorerConfig
    queries: Queries
    exact: bool = False
    cache: Cache = field(default_factory=dict, init=False, repr=False)

    @property
    def is_ordered(self) -> bool:
        """Whether the order of a query's events matters."""
        return self.base.decay < 1

    @cached_property
    def query_vectors(self) -> FloatArray:
        """float32 [query, dim], each query's unit vector under the base scorer's score and decay."""
        return self.aggregate_vectors(self.base.score, self.event_weights)

    @cached_property
    def steps_from_end(self) -> IntArray:
        """[event], the number of later events in the same query."""
        items = self.queries.items
        return np.repeat(items.offsets[1:] - 1, items.lengths) - np.arange(len(items.values))

    @cached_property
    def event_weights(self) -> FloatArray:
        """float64 [event], `decay ** steps_from_end`."""
        weights: FloatArray = self.base.decay**self.steps_from_end
        return weights

    def aggregate_vectors(self, score: str | None, weights: FloatArray) -> FloatArray:
        """Return float32 [query, dim], the normalised, weighted sum of each query's vectors.

        Args:
            score: The space whose query vectors are summed.
            weights: float64 [event].
        """
        items = self.queries.items
        vectors = self.tables.get_space(score).queries
        return sum_query_vectors(vectors, items.values, items.offsets, weights, True)


@dataclass(eq=False)
class CandidateSet:
    """The candidates of a batch of queries. A feature has one value for each of `candidates.values`.

    Attributes:
        batch: The queries.
        candidates: Row i holds the distinct item indices that are scored for query i.
        cache: The results of memoised functions of this set, which features share.
    """

    batch: QueryBatch
    candidates: RaggedArray
    cache: Cache = field(default_factory=dict, init=False, repr=False)

    def with_event_details(self, queries: Queries) -> CandidateSet:
        """Return a set that shares this one's caches, for `queries` with other times or event types."""
        candidate_set = copy(self)
        candidate_set.batch = copy(self.batch)
        candidate_set.batch.queries = queries
        return candidate_set

    @cached_property
    def query_indices(self) -> IntArray:
        """[candidate], the index of its query."""
        return self.candidates.row_indices

    @cached_property
    def base_scores(self) -> FloatArray:
        """float32 [candidate], its score under the base scorer."""
        batch = self.batch
        products = self._multiply_keys(batch.base.score, batch.query_vectors)
        return products + batch.tables.get_popularity_bias(batch.base)[self.candidates.values]

    def compute_query_similarity(self, score: str | None, weights: FloatArray) -> FloatArray:
        """Return float32 [candidate], the product of its key with its query's aggregated vector.

        Args:
            score: The space of the keys and query vectors.
            weights: float64 [event], each event's weight in its query's vector.
        """
        return self._multiply_keys(score, self.batch.aggregate_vectors(score, weights))

    def _multiply_keys(self, score: str | None, query_vectors: FloatArray) -> FloatArray:
        keys = self.batch.tables.get_space(score).keys
        return score_dense_pairs(query_vectors, keys, self.candidates.values, self.candidates.offsets)
