"""Content similarity between items, from label words, attribute values and a supplied embedding."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from trailvec.data.ragged import FloatArray, IntArray, RaggedArray, make_read_only
from trailvec.ranking.attributes import AttributeTable
from trailvec.ranking.memoization import Cache, memoize_with_lock
from trailvec.ranking.product_types import ProductTypes
from trailvec.ranking.search.spaces import normalize_rows
from trailvec.ranking.terms import TermMatrix, build_term_matrix, iter_attribute_fields, tokenize_labels
lazy from trailvec.ranking.dense_products import add_dense_scores, pack_panels
lazy from trailvec.ranking.term_kernels import add_sparse_scores, score_sparse_pairs
lazy from trailvec.ranking.vector_kernels import score_dense_pairs, sum_query_vectors

EMBEDDING_COLUMN = "embedding"
"""The catalogue's column of unit vectors, with zeros for an item that has none."""
WORD_SIMILARITY = "word_likeness"
ATTRIBUTE_SIMILARITY = "attribute_likeness"
EMBEDDING_SIMILARITY = "embedding_likeness"
CONTENT_FEATURES = WORD_SIMILARITY, ATTRIBUTE_SIMILARITY, EMBEDDING_SIMILARITY
"""The stored names of the content features. Each is a cosine."""
TYPE_SIMILARITY, DESIGN_SIMILARITY, TRAIT_SIMILARITY = "type", "design", "traits"
"""Cosines of the words that name a product's type, of its other words, and of its other attributes."""
CATEGORY_SIMILARITY = "category"
"""1 for two items of one category."""
WORD_ARRAY_NAMES = "words_offsets", "words_terms", "words_weights"
"""The learned arrays that store the `TermMatrix` of label words."""
MAX_CONTENT_CANDIDATES = 20_000
"""A search by content covers only this many of the most frequent items."""
MAX_WORD_POSTINGS = 100_000
"""The entries of the inverted index that one query's words may read. Beyond it, the query's most common words
are ignored, which have the lowest weights. Among 200,000 long labels, a session would read millions."""


class WeightedQueries(NamedTuple):
    """Queries with a weight for each event, in the dtypes for which the kernels are compiled.

    Attributes:
        items: int64 [event].
        offsets: int64 [query + 1].
        weights: float32 [event], which sum to 1 in each query.
    """

    items: IntArray
    offsets: IntArray
    weights: FloatArray

    @classmethod
    def from_weights(cls, items: RaggedArray, weights: FloatArray) -> WeightedQueries:
        """Return the queries in `items`, none of them empty, with their `weights` [event] normalised."""
        fractions = weights / np.add.reduceat(weights, items.offsets[:-1]).repeat(items.lengths)
        return cls(
            items.values.astype(np.int64), items.offsets.astype(np.int64), fractions.astype(np.float32)
        )

    def average_vectors(self, vectors: FloatArray) -> FloatArray:
        """Return float32 [query, dim], the weighted mean of each query's rows of `vectors` [item, dim]."""
        return sum_query_vectors(make_read_only(vectors), self.items, self.offsets, self.weights, False)


class ItemContent:
    """The content representations of all items, each derived on first use.

    Args:
        table: A row per item, with the column `label` and optionally EMBEDDING_COLUMN.
        attributes: The attributes of the same items.
        arrays: May hold WORD_ARRAY_NAMES for those labels. Tokenising millions of labels takes seconds.

    Attributes:
        table: As given.
        attributes: As given.
    """

    def __init__(
        self, table: pa.Table, attributes: AttributeTable, arrays: Mapping[str, Any] = frozendict()
    ) -> None:
        self.table = table
        self.attributes = attributes
        self._arrays = arrays
        self.cache: Cache = {}

    @classmethod
    def from_catalog(cls, catalog: pa.Table) -> ItemContent:
        """Return the content of the rows of an aligned `catalog`."""
        return cls(catalog, AttributeTable(catalog))

    @classmethod
    def from_vocabulary(cls, vocabulary: pa.Table, arrays: Mapping[str, Any]) -> ItemContent:
        """Return the content of the labels in `vocabulary`, whose words `arrays` may hold."""
        word_arrays = {name: arrays[name] for name in WORD_ARRAY_NAMES if name in arrays}
        return cls(vocabulary, AttributeTable(None), word_arrays)

    @property
    @memoize_with_lock
    def terms(self) -> dict[str, TermMatrix]:
        """The matrices of WORD_SIMILARITY and ATTRIBUTE_SIMILARITY, each only if two items share a term."""
        matrices = {
            WORD_SIMILARITY: self._build_word_matrix(),
            ATTRIBUTE_SIMILARITY: self._build_attribute_matrix(self.attributes.names),
        }
        return {name: matrix for name, matrix in matrices.items() if matrix and len(matrix.values)}

    @cached_property
    def product_types(self) -> ProductTypes:
        """The items' types and prices."""
        return ProductTypes(self.table["label"], self.attributes)

    def has_similarity(self, feature: str) -> bool:
        """Return whether the items have the content that one of this module's similarities compares."""
        if feature == EMBEDDING_SIMILARITY:
            return self.embedding is not None
        return self.find_term_matrix(feature) is not None

    def find_term_matrix(self, feature: str) -> TermMatrix | None:
        """Return the matrix of one of this module's similarities, or None if the items have no such terms."""
        matrix: TermMatrix | None
        if feature == TYPE_SIMILARITY:
            matrix = self.product_types.label_terms.type_terms
        elif feature == DESIGN_SIMILARITY:
            matrix = self.product_types.label_terms.design_terms
        elif feature == CATEGORY_SIMILARITY:
            matrix = self.product_types.category_terms
        elif feature == TRAIT_SIMILARITY:
            matrix = self._trait_matrix
        else:
            matrix = self.terms.get(feature)
        return matrix if matrix and len(matrix.values) else None

    def get_inverted_index(self, feature: str, item_indices: IntArray) -> TermMatrix:
        """Return `transpose_rows(item_indices)` of a similarity's matrix, which must exist. It is cached."""
        return self._build_inverted_index(feature, item_indices.astype(np.int64).tobytes())

    @memoize_with_lock
    def _build_inverted_index(self, feature: str, packed_indices: bytes) -> TermMatrix:
        matrix = self.find_term_matrix(feature)
        assert matrix is not None
        return matrix.transpose_rows(np.frombuffer(packed_indices, np.int64))

    @cached_property
    def embedding(self) -> FloatArray | None:
        """float32 [item, dim], the catalogue's embedding, or None."""
        if EMBEDDING_COLUMN not in self.table.column_names:
            return None
        values = self.table[EMBEDDING_COLUMN].combine_chunks().flatten().to_numpy()
        return make_read_only(values.reshape(len(self.table), -1))

    @property
    def feature_names(self) -> list[str]:
        """Those of CONTENT_FEATURES for which the items have content."""
        return list(self.terms) if self.embedding is None else [*self.terms, EMBEDDING_SIMILARITY]

    def compute_similarity(
        self, feature: str, queries: WeightedQueries, candidates: RaggedArray
    ) -> FloatArray:
        """Return float32 [candidate], its weighted mean cosine to its query's items.

        Args:
            feature: One of this module's similarities. If the items lack that content, the result is 0.
            queries: The queries.
            candidates: Row i holds the item indices to compare with query i.
        """
        item_indices = candidates.values.astype(np.int64)
        if matrix := self.find_term_matrix(feature):
            return score_sparse_pairs(queries, matrix, item_indices, candidates.offsets)
        if feature == EMBEDDING_SIMILARITY and self.embedding is not None:
            query_vectors = queries.average_vectors(self.embedding)
            return score_dense_pairs(query_vectors, self.embedding, item_indices, candidates.offsets)
        return np.zeros(len(item_indices), np.float32)

    @cached_property
    def _trait_matrix(self) -> TermMatrix | None:
        attributes = self.attributes
        names = [
            name
            for name in attributes.names
            if name not in (attributes.price_name, *attributes.category_names)
        ]
        return self._build_attribute_matrix([name for name in names if not attributes[name].has_fractions])

    def _build_attribute_matrix(self, names: list[str]) -> TermMatrix | None:
        fields = [field for name in names for field in iter_attribute_fields(self.attributes[name])]
        return build_term_matrix(fields, len(self.table)) if fields else None

    def _build_word_matrix(self) -> TermMatrix:
        if WORD_ARRAY_NAMES[0] not in self._arrays:
            return build_term_matrix([tokenize_labels(self.table["label"])], len(self.table))
        offsets, term_indices, values = (make_read_only(self._arrays[name]) for name in WORD_ARRAY_NAMES)
        return TermMatrix(offsets, term_indices, values, int(term_indices.max()) + 1)


class ContentScorer:
    """Scores a fixed set of items by a weighted sum of cosines to the mean content of a query.

    Args:
        content: The content of all items.
        item_indices: The items to score.
        weights: The weight of each of this module's similarities. An absent one is 0.
    """

    def __init__(self, content: ItemContent, item_indices: IntArray, weights: Mapping[str, float]) -> None:
        self._item_count = len(item_indices)
        matrices = {
            name: content.find_term_matrix(name) for name in sorted(weights, reverse=True) if weights[name]
        }
        self._term_indexes = {
            name: (matrix, content.get_inverted_index(name, item_indices), np.float32(weights[name]))
            for name, matrix in matrices.items()
            if matrix
        }
        self._embedding = content.embedding if weights.get(EMBEDDING_SIMILARITY) else None
        if self._embedding is not None:
            weight = np.float32(weights[EMBEDDING_SIMILARITY])
            self._key_panels = pack_panels(weight * self._embedding[item_indices])

    def __call__(self, queries: WeightedQueries) -> FloatArray:
        """Return float32 [query, scored item] for `queries`."""
        scores = np.zeros((len(queries.offsets) - 1, self._item_count), np.float32)
        for name, (matrix, inverted_index, weight) in self._term_indexes.items():
            max_postings = MAX_WORD_POSTINGS if name == WORD_SIMILARITY else len(inverted_index.values)
            add_sparse_scores(queries, matrix, inverted_index, weight, max_postings, scores)
        if self._embedding is not None:
            query_vectors = normalize_rows(queries.average_vectors(self._embedding))
            add_dense_scores(query_vectors, self._key_panels, scores)
        return scores
