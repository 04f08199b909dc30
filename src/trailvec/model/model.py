"""The public `Model`: item vectors, their ids, and the methods that return ranked lists."""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from os import PathLike
from pathlib import Path
from typing import Any, Unpack, cast

import numpy as np
import pyarrow as pa

from trailvec.data.id_map import ItemId, normalize_id, normalize_ids, to_iterable
from trailvec.data.ragged import FloatArray, IntArray
from trailvec.data.session_input import (
    HistoriesInput,
    ParsedEvents,
    SessionsInput,
    parse_histories,
    parse_sessions,
)
from trailvec.errors import DataError
from trailvec.model.catalog.inferred_items import InferredItems
from trailvec.model.fast_path import find_similar_unfiltered
from trailvec.model.metadata import ModelMetadata
from trailvec.model.persistence import read_model_fields, save_model
from trailvec.model.reranking import rank_candidate_ids
from trailvec.model.result_details import DetailOptions
from trailvec.model.result_lists import ResultLists, tabulate_ranked_lists, tabulate_results
from trailvec.model.results import Result
from trailvec.model.retriever import Retriever
from trailvec.model.spaces import StoredSpaces
from trailvec.model.vector_queries import find_similar_to_vector, parse_query_vector
from trailvec.ranking.config import RankerConfig, RankerSet, build_vector_rankers
from trailvec.ranking.content import ItemContent
from trailvec.ranking.eligibility import EligibilityRules
from trailvec.ranking.filter_options import FilterOptions, KeywordFilters, add_filter_help
from trailvec.ranking.filters import Filters
from trailvec.ranking.search.approximate import ApproximateIndex
from trailvec.ranking.tables import NamedArrays
from trailvec.tasks import get_tasks

type ItemIds = Iterable[ItemId]

_NO_CONTENT = ItemContent.from_vocabulary(None, {})
"""Matches no table, so a new model creates its own."""


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """Item vectors and rankers, ready for queries. Use `dataclasses.replace` for a modified copy.

    Attributes:
        vocabulary: The learned items, most frequent first, in the columns item, count and label.
        input_vectors: The input table, float32 [learned_count, dim].
        context_vectors: The context table, of the same shape. If the tables are tied, it is the same array.
        rankers: The rankers of each list type, "similar" and "recommend".
        arrays: The statistics that the rankers read, by name.
        metadata: How the model was trained, evaluated and gated.
        catalog: The learned items and then the inferred ones, in the columns item and label, a list column
            `@name` for each attribute, and any embedding.
        inferred: The vectors of the catalogue's items that have no learned vector.
        unknown: The default policy for ids with no learned vector.
        indexes: The approximate search indexes, by name.
        exclude_seen: The default of `recommend`'s parameter.
        event_types: The event type names, in the order of their codes.
        rules: The stored rules that exclude items from lists.
        spaces: The normalized tables that a large model was saved with.
        content: The lazily derived content of `catalog`, or else of the labels. Copies share it, unless they
            have another catalogue or vocabulary.
    """

    vocabulary: pa.Table
    input_vectors: FloatArray
    context_vectors: FloatArray
    rankers: Mapping[str, RankerSet] = field(default_factory=build_vector_rankers)
    arrays: NamedArrays = field(default_factory=dict)
    metadata: ModelMetadata = field(default_factory=ModelMetadata)
    catalog: pa.Table | None = None
    inferred: InferredItems | None = None
    unknown: str = "attributes"
    indexes: Mapping[str, ApproximateIndex] = field(default_factory=dict)
    exclude_seen: bool = False
    event_types: tuple[str, ...] = ()
    rules: EligibilityRules = field(default_factory=EligibilityRules)
    spaces: StoredSpaces | None = None
    content: ItemContent = _NO_CONTENT

    def __post_init__(self) -> None:
        if self.catalog is not None and self.content.table is not self.catalog:
            object.__setattr__(self, "content", ItemContent.from_catalog(self.catalog))
        elif self.catalog is None and self.content.table is not self.vocabulary:
            object.__setattr__(self, "content", ItemContent.from_vocabulary(self.vocabulary, self.arrays))

    def __repr__(self) -> str:
        item_count, dim = self.input_vectors.shape
        return f"<trailvec.Model: {item_count:,} items, dim {dim}>"

    @cached_property
    def items(self) -> list[str]:
        """The learned items' ids, in row order."""
        item_ids: list[str] = self.vocabulary["item"].to_pylist()
        return item_ids

    @property
    def counts(self) -> IntArray:
        """The learned items' training event counts, in row order."""
        # Arrow's own conversion imports pandas, which would double the time of a one-shot query.
        return cast(IntArray, np.from_dlpack(self.vocabulary["count"].combine_chunks()))

    @cached_property
    def record(self) -> dict[str, Any]:
        """How the model was trained and evaluated: `metadata` as JSON values."""
        return self.metadata.to_json()

    @cached_property
    def takes_histories(self) -> bool:
        """Whether a query of `recommend` is a user's list of sessions, instead of one session."""
        task = get_tasks().get(self.metadata.task or "")
        return task is not None and task.query_type == "history"

    @cached_property
    def retriever(self) -> Retriever:
        """The index-level query interface, which caches the derived tables."""
        # It gets a copy, because a reference cycle would retain its tables until a garbage collection.
        return Retriever(replace(self))

    def similar(
        self,
        item: ItemId | Sequence[float] | FloatArray,
        k: int = 10,
        allowed: ItemIds | None = None,
        **options: Any,
    ) -> list[Result]:
        """Return the k items most similar to an item, best first, excluding the item itself.

        Args:
            item: An id, or a vector such as a row of the exported `queries` table or a mean of several. A
                vector is ranked by the vectors alone.
            k: The number of results. Each unpacks as (item, score).
            allowed: Return only these ids.
            **options: The filters and other options of `similar_batch`.
        """
        vector = parse_query_vector(item)
        if vector is not None:
            return find_similar_to_vector(self.retriever, vector, k, allowed=allowed, **options)
        item_id = normalize_id(item)
        if allowed is None and options.keys() <= {"blend"}:
            results = find_similar_unfiltered(self.retriever, item_id, k, options.get("blend", True))
            if results is not None:
                return results
        return self.similar_batch([item_id], k, allowed, **options)[0]

    @add_filter_help
    def similar_batch(
        self,
        items: ItemIds,
        k: int = 10,
        allowed: ItemIds | None = None,
        *,
        unknown: str | None = None,
        relation: str | None = None,
        score: str | None = None,
        blend: bool = True,
        exact: bool = False,
        fields: Iterable[str] | None = None,
        reasons: bool = False,
        **filters: Unpack[KeywordFilters],
    ) -> ResultLists:
        """Return, for each item, the k most similar items that pass the filters, best first.

        Args:
            items: The ids to find neighbours for.
            k: The number of results for each.
            unknown: The policy for an id with no learned vector: error, skip, popular or attributes.
                Default: the model's.
            relation: "substitute" for items to buy instead, or "complement" for items to buy as well.
            score: Rank by this score of the vectors alone: input, context, input-context, combined or cross.
            blend: False ranks by the model's own score of the vectors alone, as exported vectors do.
            exact: Do not use the model's approximate index.
            fields: Give each result these `.fields`: "label", and any attributes of the catalogue.
            reasons: Give each result its `.reason`, such as the query item that led to it.
            **filters: See `FilterOptions`.
        """
        retriever = self.retriever
        details = DetailOptions.from_arguments(retriever, fields, reasons)
        item_ids = normalize_ids(items, "items")
        events = ParsedEvents(item_ids, np.arange(len(item_ids) + 1))
        queries, use_popular_fallback = retriever.encode_queries(events, unknown, "error")
        ranked_lists = retriever.rank_queries(
            "similar",
            queries,
            k,
            ranker=retriever.get_ranker("similar", blend, score, relation),
            filters=Filters(allowed=allowed, **filters),
            exact=exact,
            use_popular_fallback=use_popular_fallback,
        )
        lists = details.add_details(retriever, "similar", queries, retriever.to_results(ranked_lists))
        return ResultLists(
            lists, partial(tabulate_ranked_lists, ranked_lists, retriever.item_table, item_ids)
        )

    @add_filter_help
    def recommend(
        self,
        sessions: SessionsInput | HistoriesInput,
        k: int = 20,
        exclude_seen: bool | None = None,
        allowed: ItemIds | None = None,
        blend: bool = True,
        *,
        unknown: str | None = None,
        relation: str | None = None,
        exact: bool = False,
        fields: Iterable[str] | None = None,
        reasons: bool = False,
        **filters: Unpack[KeywordFilters],
    ) -> ResultLists:
        """Return the k best items for each session. A score estimates the probability of being the next item.

        Args:
            sessions: A list for each session, oldest event first. An event is an id, or a mapping with `item`
                and optionally `event` (its type) and `time`. A model that takes histories has a list of such
                sessions for each user, and scores the probability that the next session holds the item.
            k: The number of results for each.
            exclude_seen: Exclude the session's own items. Default: as the model was trained.
            blend: False ranks by the vectors and popularity alone.
            unknown: The policy for an id with no learned vector: error, skip, popular or attributes.
                Default: the model's.
            relation: "complement" takes each session as a cart, and lists items to buy with the whole of it.
                They exclude the cart's items, and a score is a confidence from 0 to 1.
            exact: Do not use the model's approximate index.
            fields: Give each result these `.fields`: "label", and any attributes of the catalogue.
            reasons: Give each result its `.reason`, such as the query item that led to it.
            **filters: See `FilterOptions`.
        """
        retriever = self.retriever
        details = DetailOptions.from_arguments(retriever, fields, reasons)
        ranker = retriever.get_ranker("recommend", blend, relation=relation)
        list_type = "similar" if relation else "recommend"
        if relation:
            exclude_seen = True
        events = self._parse_events(sessions, ranker)
        queries, use_popular_fallback = retriever.encode_queries(events, unknown, "popular")
        if relation:
            queries = queries.take_last_sessions()
        ranked_lists = retriever.rank_queries(
            list_type,
            queries,
            k,
            ranker=ranker,
            filters=Filters(allowed=allowed, **filters),
            exclude_seen=self.exclude_seen if exclude_seen is None else exclude_seen,
            exact=exact,
            use_popular_fallback=use_popular_fallback,
        )
        lists = details.add_details(retriever, list_type, queries, retriever.to_results(ranked_lists))
        return ResultLists(lists, partial(tabulate_ranked_lists, ranked_lists, retriever.item_table))

    @add_filter_help
    def get_trending(
        self,
        k: int = 20,
        allowed: ItemIds | None = None,
        *,
        item: ItemId | None = None,
        fields: Iterable[str] | None = None,
        reasons: bool = False,
        **filters: Unpack[KeywordFilters],
    ) -> list[Result]:
        """Return the k recent best sellers. A score is the item's fraction of the time-decayed sales.

        Args:
            k: The number of results.
            item: An id for `same`, `different` and `within` to compare with. It is not listed itself.
            fields: Give each result these `.fields`: "label", and any attributes of the catalogue.
            reasons: Give each result its `.reason`, such as the query item that led to it.
            **filters: See `FilterOptions`.
        """
        retriever = self.retriever
        details = DetailOptions.from_arguments(retriever, fields, reasons)
        parsed_filters = Filters(allowed=allowed, **filters)
        if item is None and parsed_filters.needs_anchor_item:
            raise DataError("same, different and within compare with an item. Give item, or use where.")
        events = parse_sessions([[] if item is None else [item]])
        anchor_policy = "attributes,error" if parsed_filters.needs_anchor_item else "attributes,skip"
        anchors, _ = retriever.encode_queries(events, anchor_policy, "error")
        ranked_lists = retriever.rank_trending(anchors, k, parsed_filters)
        return details.add_details(retriever, "recommend", anchors, retriever.to_results(ranked_lists))[0]

    def rank_candidates(
        self, items: Iterable[Any], candidates: ItemIds, k: int | None = None, **options: Any
    ) -> list[Result]:
        """Return all candidates in the best order for one session, with unknown ids last, as supplied.

        Args:
            items: A session as in `recommend`, or a history if the model takes those. If it has no known
                item, the order is that of recent best sellers.
            candidates: The ids to order, such as search results. A repeated id is returned once.
            k: The number of results. Default: all.
            **options: The filters and other options of `rank_candidates_batch`.
        """
        return self.rank_candidates_batch([items], [candidates], k, **options)[0]

    @add_filter_help
    def rank_candidates_batch(
        self,
        sessions: SessionsInput | HistoriesInput,
        candidates: Iterable[ItemIds],
        k: int | None = None,
        *,
        exclude_seen: bool = False,
        blend: bool = True,
        unknown: str | None = None,
        fields: Iterable[str] | None = None,
        reasons: bool = False,
        **filters: Unpack[FilterOptions],
    ) -> ResultLists:
        """Return each session's own candidates, best first. Unknown ids come last, with the source "unknown".

        Args:
            sessions: The sessions or histories, as in `recommend`.
            candidates: A list of ids for each of them.
            k: The number of results for each. Default: all.
            exclude_seen: Remove the session's own items from its candidates.
            blend: False ranks by the vectors and popularity alone.
            unknown: The policy for an id of a session with no learned vector. Default: the model's.
            fields: Give each result these `.fields`: "label", and any attributes of the catalogue.
            reasons: Give each result its `.reason`, such as the query item that led to it.
            **filters: See `FilterOptions`.
        """
        retriever = self.retriever
        details = DetailOptions.from_arguments(retriever, fields, reasons)
        events = self._parse_events(sessions, retriever.get_ranker("recommend", blend))
        queries, _ = retriever.encode_queries(events, unknown, "popular")
        candidate_ids = [normalize_ids(ids, "candidates") for ids in to_iterable(candidates, "candidates")]
        if len(candidate_ids) != len(queries):
            raise DataError(
                f"There are {len(queries)} sessions and {len(candidate_ids)} lists of candidates. "
                "Give one list for each session."
            )
        result_lists = rank_candidate_ids(
            retriever, queries, candidate_ids, k, Filters(**filters), blend=blend, exclude_seen=exclude_seen
        )
        lists = details.add_details(retriever, "recommend", queries, result_lists)
        return ResultLists(lists, partial(tabulate_results, list(map(tuple, result_lists)), retriever))

    def labels(self, items: ItemIds) -> list[str | None]:
        """Return each item's label, from the catalogue or the log.

        Args:
            items: Item ids. One that is unknown or has no label gets None.
        """
        return self.retriever.get_labels(self.retriever.id_map.lookup_indices(normalize_ids(items, "items")))

    def digest(self) -> str:
        """Return the hexadecimal SHA-256 of the learned items' ids and counts, and of both vector tables."""
        digest = hashlib.sha256(json.dumps(self.vocabulary["item"].to_pylist()).encode())
        digest.update(np.ascontiguousarray(self.counts, np.int64).data)
        for table in (self.input_vectors, self.context_vectors):
            digest.update(np.ascontiguousarray(table, np.float32).data)
        return digest.hexdigest()

    def save(self, folder: str | PathLike[str]) -> None:
        """Write the model atomically.

        Args:
            folder: A new or empty directory, or one that holds a model, which is replaced.
        """
        save_model(self, Path(folder))

    @classmethod
    def open(cls, folder: str | PathLike[str]) -> Model:
        """Return a saved model, after verifying its checksums. Its arrays are memory-mapped.

        Args:
            folder: A directory that `save` wrote. `trailvec.load` also takes versions and aliases.
        """
        return cls(**read_model_fields(Path(folder)))

    def _parse_events(self, sessions: SessionsInput | HistoriesInput, ranker: RankerConfig) -> ParsedEvents:
        """Return the events of histories if the model takes those, and otherwise of sessions."""
        if self.takes_histories:
            return parse_histories(sessions)
        is_ordered = not (ranker.is_basket or ranker.relation)
        return parse_sessions(cast(SessionsInput, sessions), is_ordered)
