"""`Model.similar` for a vector instead of an id, such as the mean of several exported rows."""

from collections.abc import Iterable
from functools import partial
from typing import Any, Unpack

import numpy as np

from trailvec.data.queries import Queries
from trailvec.data.ragged import BoolArray, FloatArray, RaggedArray
from trailvec.errors import DataError
from trailvec.model.paging import rank_page
from trailvec.model.result_details import DetailOptions
from trailvec.model.results import RankedLists, Result
from trailvec.model.retriever import Retriever
from trailvec.model.routing import rank_filtered
from trailvec.ranking.deadline import check_deadline
from trailvec.ranking.engine import search_by_base_score
from trailvec.ranking.filter_options import FilterOptions
from trailvec.ranking.filters import Filters
from trailvec.ranking.search.spaces import normalize_rows
from trailvec.ranking.search.top_k import TopK

_MIN_MAGNITUDE, _MAX_MAGNITUDE = 1e-18, 1e18
"""Bounds on an unnormalized query vector's largest component. Boosted scores then stay within float32."""


def parse_query_vector(item: Any) -> FloatArray | None:
    """Return item as a float64 vector, or None if it is not one.

    A sequence of only integers is not a vector: it is most likely a list of ids, passed by mistake.
    """
    if isinstance(item, np.ndarray):
        return item.astype(np.float64) if item.dtype.kind == "f" else None
    if not isinstance(item, list | tuple):
        return None
    is_numeric = all(isinstance(component, int | float | np.floating) for component in item)
    if not is_numeric or all(type(component) is int for component in item):
        return None
    try:
        return np.array(item, np.float64)
    except OverflowError:
        raise DataError("A vector's numbers must fit in float64. Rescale the vector.") from None


def find_similar_to_vector(
    retriever: Retriever,
    vector: FloatArray,
    k: int,
    *,
    score: str | None = None,
    exact: bool = False,
    blend: bool = False,
    unknown: str | None = None,
    relation: str | None = None,
    fields: Iterable[str] | None = None,
    reasons: bool = False,
    **filters: Unpack[FilterOptions],
) -> list[Result]:
    """Return the k items nearest to a vector, by the vectors alone.

    The keyword arguments are those of `Model.similar_batch`, of which `blend` and `unknown` have no effect.

    Args:
        retriever: The model's retriever.
        vector: A finite, non-zero float64 vector, as wide as the space of the score.
        k: The number of results.
    """
    if relation is not None:
        raise DataError(f"relation={relation!r} needs an item. Give an id instead of the vector.")
    details = DetailOptions.from_arguments(retriever, fields, reasons)
    parsed_filters = Filters(**filters)
    base_scorer = retriever.get_ranker("similar", blend=False, score=score).base
    tables = retriever.get_tables("similar")
    width = tables.get_space(base_scorer.score).keys.shape[1]
    if vector.shape != (width,) or not np.isfinite(vector).all() or not vector.any():
        raise DataError(f"A vector for this model has {width} finite numbers, not all zero.")
    if parsed_filters.needs_anchor_item:
        raise DataError(
            "same, different and within compare with an item, and a vector has no attributes. Use where."
        )
    query_vectors = _scale_query_vector(vector, base_scorer.score)

    def search_vector(_: Queries, k: int, allowed: BoolArray | None, *, exact: bool) -> TopK:
        check_deadline()
        return search_by_base_score(tables, base_scorer, query_vectors, k, None, allowed, exact, 1)

    def rank_top_k(k: int, filters: Filters, exact: bool) -> RankedLists:
        placeholder_query = Queries(RaggedArray.from_singletons(np.zeros(1, np.int64)))
        search = partial(search_vector, exact=exact)
        return rank_filtered(retriever, placeholder_query, k, filters, search, search)

    ranked_lists = rank_page(rank_top_k, k, parsed_filters, exact or not retriever.model.indexes)
    return details.add_details(retriever, "similar", None, retriever.to_results(ranked_lists))[0]


def _scale_query_vector(vector: FloatArray, score: str | None) -> FloatArray:
    """Return a finite, non-zero vector as a float32 array [1, width], of length 1 if `score` is a cosine."""
    magnitude = np.abs(vector).max()
    if score != "input-context":
        # A power of two scales exactly, and keeps the sum of squares from overflow and underflow.
        _, exponent = np.frexp(magnitude)
        return normalize_rows(np.ldexp(vector, -exponent).astype(np.float32)[None])
    if not _MIN_MAGNITUDE <= magnitude <= _MAX_MAGNITUDE:
        raise DataError(
            f"The score input-context is a dot product, so the vector's largest magnitude must be between "
            f"{_MIN_MAGNITUDE:g} and {_MAX_MAGNITUDE:g}, not {magnitude:g}. Rescale the vector."
        )
    return vector.astype(np.float32)[None]
