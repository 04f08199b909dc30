"""The one query path: encode ids, apply filters, rank or fall back, and label each result's source."""

from functools import cached_property, partial
from itertools import islice
from typing import get_args

import numpy as np

from trailvec.data.id_map import IdMap
from trailvec.data.queries import Queries
from trailvec.data.ragged import BoolArray, IntArray
from trailvec.data.session_input import ParsedEvents
from trailvec.errors import DataError
from trailvec.model.paging import rank_page
from trailvec.model.results import (
    RESULT_CLASSES,
    RESULT_SOURCES,
    RankedLists,
    Result,
    pause_garbage_collection,
)
from trailvec.model.routing import rank_filtered
from trailvec.model.spaces import build_item_space
from trailvec.model.unknown_items import build_unknown_item_error
from trailvec.ranking.config import LAST_ITEM_DECAY, BaseScorerConfig, RankerConfig
from trailvec.ranking.deadline import check_deadline
from trailvec.ranking.eligibility import ItemEligibility
from trailvec.ranking.engine import rank_items
from trailvec.ranking.fallback import FallbackRanker
from trailvec.ranking.filters import Filters
from trailvec.ranking.products import ProductRule, Products
from trailvec.ranking.relations import get_relation_ranker
from trailvec.ranking.search.spaces import EmbeddingSpace
from trailvec.ranking.search.top_k import TopK
from trailvec.ranking.seasonality import compute_item_penalties
from trailvec.ranking.supplied_candidates import CandidateQueries
from trailvec.ranking.tables import RankingTables
from trailvec.ranking.trending import compute_trending_scores
from trailvec.settings.retrieval import UnknownItemPolicy
from trailvec.settings.training import ScoreName
lazy from trailvec.model.model import Model

_NO_FILTERS = Filters()


class Retriever:
    """Ranks queries of item indices for one model. It derives each table on first use and caches it.

    Item indices number the learned items first and then the inferred ones. A `list_type` is "similar" or
    "recommend".

    Attributes:
        model: The model.
        learned_count: The number of learned items.
        item_table: The columns item and label for every item index, and any catalogue columns.
        id_map: The mapping between item ids and item indices.
        content: The items' label words, attributes and embeddings.
        attributes: The catalogue's attributes.
    """

    def __init__(self, model: Model) -> None:
        self.model = model
        self.learned_count = len(model.vocabulary)
        self.item_table = model.vocabulary if model.catalog is None else model.catalog
        self.id_map = IdMap(self.item_table["item"], model.metadata.joins_id_variants)
        self.content = model.content
        self.attributes = self.content.attributes
        self._tables: dict[str | None, RankingTables] = {}
        self._vectors_only_rankers = {
            list_type: rankers.vectors.model_copy(update={"is_vectors_only": True})
            for list_type, rankers in model.rankers.items()
        }

    @cached_property
    def counts(self) -> IntArray:
        """Each item's training event count, int64 [item_count]. It is 0 for inferred items."""
        counts = np.zeros(len(self.id_map), np.int64)
        counts[: self.learned_count] = self.model.counts
        return counts

    @cached_property
    def eligibility(self) -> ItemEligibility:
        """The model's stored rules, as item masks."""
        return ItemEligibility(self.model.rules, self.id_map, self.counts, self.model.arrays)

    @cached_property
    def products(self) -> Products | None:
        """Each item's product, or None if no product has several ids."""
        return Products.from_model_parts(self.item_table, self.model.arrays)

    @cached_property
    def _fallback_ranker(self) -> FallbackRanker:
        rankers = self.model.rankers.get("recommend")
        sales_name = rankers.trending_sales if rankers else None
        trending_scores = compute_trending_scores(self.counts, self.model.arrays, sales_name)
        return FallbackRanker(
            self.counts,
            self.content,
            trending_scores,
            compute_item_penalties(self.model.arrays, len(self.counts)),
        )

    def set_unavailable(self, item_ids: frozenset[str]) -> None:
        """Exclude items from every later list, in place of the previous set. Passing that set costs nothing.

        Args:
            item_ids: The ids of the items that are out of stock. Unknown ones are allowed.
        """
        if item_ids is not self.eligibility.unavailable_ids:
            # A query in another thread keeps the previous object, so it cannot cache a stale mask here.
            model = self.model
            self.eligibility = ItemEligibility(model.rules, self.id_map, self.counts, model.arrays, item_ids)

    def get_labels(self, item_indices: IntArray) -> list[str | None]:
        """Return each item's label, or None if it has none.

        Args:
            item_indices: The items. An unknown one is -1.
        """
        label_column = self.item_table["label"]
        return [label_column[index].as_py() if index >= 0 else None for index in item_indices.tolist()]

    def get_tables(self, list_type: str) -> RankingTables:
        """Return the tables that ranking reads.

        Args:
            list_type: The list type. Only the inferred vectors' lengths depend on it, so a model without
                inferred items has one set of tables.
        """
        model = self.model
        cache_key = list_type if model.inferred else None
        if cache_key not in self._tables:
            indexes = [
                index
                for name, index in model.indexes.items()
                if cache_key is None or name.startswith(list_type)
            ]
            inferred_count = len(self.id_map) - self.learned_count
            self._tables[cache_key] = RankingTables(
                model.counts,
                model.arrays,
                partial(build_item_space, model, list_type),
                inferred_count,
                indexes,
                content=self.content,
                confidence=model.inferred.confidence if model.inferred else None,
            )
        return self._tables[cache_key]

    def clear_tables(self) -> None:
        """Release the derived tables, each of which is as large as a learned one."""
        self._tables.clear()

    def get_space(self, list_type: str, score: str | None = None) -> EmbeddingSpace:
        """Return the query and key tables, [item_count, width], whose dot product is a vector score.

        Args:
            list_type: The list type.
            score: A score name. Default: the model's own vector score for the list type.
        """
        ranker = self.get_ranker(list_type, blend=False, score=score)
        return self.get_tables(list_type).get_space(ranker.base.score)

    def get_ranker(
        self, list_type: str, blend: bool = True, score: str | None = None, relation: str | None = None
    ) -> RankerConfig:
        """Return the ranker that a query's options select.

        Args:
            list_type: The list type.
            blend: True selects the deployed ranker, and False the vectors alone.
            score: A score name, which selects the vectors alone under that score.
            relation: "substitute" or "complement", which selects that relation's ranker.
        """
        if relation is not None:
            if score is not None:
                raise DataError(f"relation={relation!r} has its own ranker. Omit the named score.")
            ranker = get_relation_ranker(
                relation, self.model.arrays, self.model.rankers["similar"].relations, blend
            )
            if list_type != "similar" and relation != "complement":
                raise DataError(
                    f"relation={relation!r} applies to one item. Use similar, or the relation complement."
                )
            return ranker
        if score is None:
            return self.model.rankers[list_type].deployed if blend else self._vectors_only_rankers[list_type]
        if score not in get_args(ScoreName):
            raise DataError(f"Unknown score {score!r}. Choose one of: {', '.join(get_args(ScoreName))}.")
        return RankerConfig(base=BaseScorerConfig(score=score, decay=LAST_ITEM_DECAY), is_vectors_only=True)

    def encode_queries(
        self, events: ParsedEvents, policy: str | None, default_fallback: str
    ) -> tuple[Queries, bool]:
        """Return the queries of the known ids that show interest, and whether to use the popular fallback.

        Args:
            events: The callers' events, with item ids.
            policy: The policy for unknown items. Default: the model's.
            default_fallback: The policy that follows "attributes" if no second one is named.

        Raises:
            UnknownItemError: An id is unknown, and the effective policy is "error".
        """
        policy = self.model.unknown if policy is None else policy
        if policy not in get_args(UnknownItemPolicy):
            raise DataError(f"unknown cannot be {policy!r}: choose error, skip, popular or attributes.")
        fallback_policy = default_fallback if policy == "attributes" else policy.removeprefix("attributes,")
        events = events.filter_event_types(self.model.metadata.is_interest_type)
        item_indices = self.id_map.lookup_indices(events.items)
        queries = events.to_queries(item_indices, self.model.event_types)
        is_known = item_indices >= 0
        if not policy.startswith("attributes"):
            is_known &= item_indices < self.learned_count
        if not is_known.all():
            if fallback_policy == "error":
                raise build_unknown_item_error(events.items, queries.items.row_indices, is_known)
            queries = queries.filter_events(is_known)
        return queries, fallback_policy == "popular"

    def rank_queries(
        self,
        list_type: str,
        queries: Queries,
        k: int,
        *,
        ranker: RankerConfig | None = None,
        filters: Filters | None = None,
        exclude_seen: bool = True,
        exact: bool = False,
        use_popular_fallback: bool = False,
        threads: int | None = None,
        one_per_product: bool = True,
    ) -> RankedLists:
        """Return each query's top k. Python, the CLI, HTTP, exports, evaluation and the gate all call this.

        Args:
            list_type: The list type.
            queries: The queries, as item indices.
            k: The number of slots, which is limited to the item count.
            ranker: The ranker. Default: the deployed one.
            filters: The filters, which apply in addition to the stored rules.
            exclude_seen: Whether a query's own items are excluded.
            exact: Whether to ignore the approximate index.
            use_popular_fallback: Whether an empty query gets popular items, instead of an empty list.
            threads: The number of ranking threads, or None for the engine's default.
            one_per_product: Whether a list holds one id of each product. Evaluation scores every id.
        """
        ranker = ranker or self.get_ranker(list_type)
        apply_automatic_rules = not (ranker.is_vectors_only or isinstance(queries, CandidateQueries))
        product_rule = None
        if apply_automatic_rules and one_per_product and self.products:
            is_relation = ranker is not self.get_ranker(list_type)
            product_rule = ProductRule(self.products, exclude_seen, is_relation)

        def rank_with_model(queries: Queries, k: int, allowed: BoolArray | None, *, exact: bool) -> TopK:
            check_deadline()
            return rank_items(
                self.get_tables(list_type),
                ranker,
                queries,
                k,
                exclude_seen=exclude_seen,
                allowed=allowed,
                exact=exact,
                threads=threads,
            )

        def rank_with_fallback(queries: Queries, k: int, allowed: BoolArray | None) -> TopK:
            check_deadline()
            prefers_similar = not ranker.excludes_similar
            return self._fallback_ranker.rank_items(queries, k, allowed, exclude_seen, prefers_similar)

        def rank_top_k(k: int, filters: Filters, exact: bool) -> RankedLists:
            return rank_filtered(
                self,
                queries,
                k,
                filters,
                partial(rank_with_model, exact=exact),
                rank_with_fallback,
                apply_automatic_rules=apply_automatic_rules,
                product_rule=product_rule,
                ranker=ranker,
                use_popular_fallback=use_popular_fallback,
            )

        return rank_page(rank_top_k, k, filters or _NO_FILTERS, exact or not self.model.indexes)

    def rank_trending(self, anchors: Queries, k: int, filters: Filters) -> RankedLists:
        """Return the recent best sellers for each query. With no anchor item, they are the fallback list.

        Args:
            anchors: For each list, the item that is excluded and that filters compare with, or no item.
            k: The number of slots.
            filters: The filters, which apply in addition to the stored rules.
        """
        product_rule = (
            ProductRule(self.products, exclude_seen=True, is_relation=False) if self.products else None
        )

        def rank_by_sales(queries: Queries, k: int, allowed: BoolArray | None) -> TopK:
            check_deadline()
            return self._fallback_ranker.rank_items(queries, k, allowed, exclude_seen=True, use_content=False)

        def rank_top_k(k: int, filters: Filters, exact: bool) -> RankedLists:
            return rank_filtered(
                self,
                anchors,
                k,
                filters,
                rank_by_sales,
                rank_by_sales,
                apply_automatic_rules=True,
                product_rule=product_rule,
                use_popular_fallback=True,
            )

        ranked_lists = rank_page(rank_top_k, k, filters, exact=True)
        ranked_lists.source_codes[:] = RESULT_SOURCES.index("trending")
        return ranked_lists

    def to_results(self, ranked_lists: RankedLists) -> list[list[Result]]:
        """Return each query's results with item ids, omitting empty slots.

        Args:
            ranked_lists: Lists that this retriever ranked.
        """
        is_filled = ranked_lists.item_indices >= 0
        item_ids = self.id_map.lookup_ids(ranked_lists.item_indices[is_filled].tolist())
        id_score_pairs = zip(item_ids, ranked_lists.scores[is_filled].tolist(), strict=True)
        result_classes = map(RESULT_CLASSES.__getitem__, ranked_lists.source_codes[is_filled].tolist())
        # tuple.__new__ skips the named tuple's Python constructor, so no bytecode runs for each result.
        results = map(tuple.__new__, result_classes, id_score_pairs, strict=False)
        with pause_garbage_collection(is_filled.size):
            return [list(islice(results, length)) for length in is_filled.sum(axis=1).tolist()]
