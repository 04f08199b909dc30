"""Rank items for the users of a log, and users for an item. A model stores no user data."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from trailvec import schemas
from trailvec.data.corpus import Corpus
from trailvec.data.histories import build_history_queries, group_sessions_by_user, split_by_event_count
from trailvec.data.memory import release_mapped_pages
from trailvec.data.queries import MISSING_EVENT_TYPE, Queries
from trailvec.data.ragged import FloatArray, IntArray, RaggedArray, find_indices
from trailvec.errors import DataError, UnknownItemError
from trailvec.model.export import LIST_BATCH_SIZE, ExportPath, write_list_batches
from trailvec.model.model import Model
from trailvec.model.paging import validate_k
from trailvec.model.result_details import NO_DETAILS, DetailOptions
from trailvec.model.result_lists import flatten_lists
from trailvec.model.results import RankedLists, Result
from trailvec.ranking.candidate_set import CandidateSet, QueryBatch
from trailvec.ranking.filters import Filters
from trailvec.ranking.probabilities import apply_sigmoid
from trailvec.ranking.scoring import get_candidate_scorer
from trailvec.utils.progress import show_progress

BATCH_USERS, BATCH_EVENTS = 8192, 500_000
"""The numbers of users and of their events at which a batch ends, which bound the memory of ranking."""

_AUDIENCE_SCHEMA = pa.schema({"user": pa.string(), "score": pa.float32()})
_AUDIENCE_ORDER = [("score", "descending"), ("user", "ascending")]


@dataclass(frozen=True)
class RecommendOptions:
    """Options of `Model.recommend`, held so that they can be validated before a log is read."""

    k: int = 20
    filters: Filters | None = None
    exclude_seen: bool | None = None
    blend: bool = True
    exact: bool = False


def require_item_index(model: Model, item_id: str) -> int:
    """Return an item's index, or raise an UnknownItemError.

    Args:
        model: The model.
        item_id: The id of a learned or inferred item.
    """
    item_index = int(model.retriever.id_map.lookup_indices([item_id])[0])
    if item_index < 0:
        raise UnknownItemError(
            f"Unknown item {item_id!r:.200}: the model learned no vector for it. Check the id."
        )
    return item_index


@dataclass(frozen=True)
class UserRecommender:
    """Queries one model with the histories of an ingested log's users.

    Attributes:
        model: A model that takes histories.
        corpus: The log's sessions, with user indices.
        user_ids_path: The Parquet file that ingestion wrote, with each `user` index and its `user_id`.
    """

    model: Model
    corpus: Corpus
    user_ids_path: Path

    @cached_property
    def sessions(self) -> RaggedArray:
        """The session indices of each user, oldest first."""
        return group_sessions_by_user(self.corpus)

    def __len__(self) -> int:
        return len(self.sessions)

    def find_user_index(self, user_id: str) -> int | None:
        """Return a user's index, or None if the log has no such user.

        Args:
            user_id: The id as logged. Under join_twins, an integer also matches with or without a final
                ".0". Case always matters, since another spelling may be another person.
        """
        spellings = [user_id]
        digits = user_id.removesuffix(".0")
        if self.model.metadata.joins_id_variants and digits.isdecimal():
            spellings += [digits, f"{digits}.0"]
        matches = pq.read_table(self.user_ids_path, filters=pc.field("user_id").isin(spellings))
        index_by_id = dict(zip(matches["user_id"].to_pylist(), matches["user"].to_pylist(), strict=True))
        return next((index_by_id[spelling] for spelling in spellings if spelling in index_by_id), None)

    def recommend(
        self, user_index: int | None, options: RecommendOptions, details: DetailOptions = NO_DETAILS
    ) -> list[Result]:
        """Return one user's list.

        Args:
            user_index: The result of `find_user_index`. None gets the popular items.
            options: The query's options.
            details: The fields and reasons to add to the results.
        """
        if user_index is None:
            queries = Queries(RaggedArray(np.empty(0, np.int64), np.zeros(2, np.int64)))
        else:
            queries = self._build_queries(np.array([user_index]))
        retriever = self.model.retriever
        result_lists = retriever.to_results(self._rank_queries(queries, options))
        return details.add_details(retriever, "recommend", queries, result_lists)[0]

    def export_lists(self, path: ExportPath, options: RecommendOptions, is_feed: bool = False) -> list[Path]:
        """Write every user's list to a file that only its owner can read, and return the files written.

        Args:
            path: The file, ending in .parquet or .csv.
            options: The options of every query.
            is_feed: Whether a program reads the CSV file, so that plain ids such as `-aB3x` are not escaped.
        """
        batch_user_count = min(BATCH_USERS, 1 + LIST_BATCH_SIZE // validate_k(options.k))
        batches = self._iter_list_batches(options, batch_user_count)
        return write_list_batches(path, batches, "users' lists", is_feed, private=True)

    def find_audience(
        self, item_id: str, k: int, exclude_seen: bool | None = None
    ) -> list[tuple[str, float]]:
        """Return the ids of the k users whose next session most likely holds an item, with that probability.

        Args:
            item_id: The item.
            k: The number of users.
            exclude_seen: Exclude users whose history holds the item. Default: as the model was trained.
        """
        k = validate_k(k)
        item_index = require_item_index(self.model, item_id)
        if exclude_seen is None:
            exclude_seen = self.model.exclude_seen
        top_users = _AUDIENCE_SCHEMA.empty_table()
        for user_ids, queries in self._iter_query_batches("Scoring users", BATCH_USERS):
            histories = queries.items
            is_eligible = histories.lengths > 0
            if exclude_seen:
                is_eligible &= histories.filter_values(histories.values == item_index).lengths == 0
            query_indices = np.flatnonzero(is_eligible)
            if not len(query_indices):
                continue
            probabilities = self._predict_probabilities(queries.take_queries(query_indices), item_index)
            scored_users = pa.table({"user": user_ids.take(query_indices), "score": probabilities})
            top_users = pa.concat_tables([top_users, scored_users.cast(_AUDIENCE_SCHEMA)])
            top_users = top_users.take(pc.select_k_unstable(top_users, k, _AUDIENCE_ORDER))
        return list(zip(top_users["user"].to_pylist(), top_users["score"].to_pylist(), strict=True))

    def _predict_probabilities(self, queries: Queries, item_index: int) -> FloatArray:
        """Return, for each query, the probability that its next session holds the item."""
        rankers = self.model.rankers["recommend"]
        tables = self.model.retriever.get_tables("recommend")
        # If validation deployed the popularity baseline, it would give every user the same score.
        ranker = rankers.deployed if rankers.deployed.is_pointwise else rankers.baselines["buy_again"]
        candidates = RaggedArray.from_singletons(np.full(len(queries), item_index))
        candidate_set = CandidateSet(QueryBatch(tables, ranker.base, queries), candidates)
        scorer = get_candidate_scorer(tables, ranker)
        return apply_sigmoid(scorer.compute_raw_scores(candidate_set))

    def _iter_list_batches(self, options: RecommendOptions, batch_user_count: int) -> Iterator[pa.Table]:
        """Yield validated tables of every user's list."""
        item_table = self.model.retriever.item_table
        item_ids = item_table["item"].combine_chunks()
        labels = item_table["label"].combine_chunks()
        for user_ids, queries in self._iter_query_batches("Ranking for users", batch_user_count):
            entries = flatten_lists(self._rank_queries(queries, options))
            batch = pa.table(
                {
                    "user": user_ids.take(entries.query_indices),
                    "rank": entries.ranks,
                    "item": item_ids.take(entries.item_indices),
                    "label": labels.take(entries.item_indices),
                    "score": entries.scores,
                    "source": entries.sources,
                }
            )
            schemas.validate_table("users", batch)
            yield batch

    def _rank_queries(self, queries: Queries, options: RecommendOptions) -> RankedLists:
        retriever = self.model.retriever
        return retriever.rank_queries(
            "recommend",
            queries,
            options.k,
            ranker=retriever.get_ranker("recommend", options.blend),
            filters=options.filters,
            exclude_seen=self.model.exclude_seen if options.exclude_seen is None else options.exclude_seen,
            exact=options.exact,
            use_popular_fallback=True,
        )

    def _iter_query_batches(
        self, description: str, max_user_count: int
    ) -> Iterator[tuple[pa.Array, Queries]]:
        """Yield the ids and the queries of each batch of users, under a progress bar with the description."""
        with (
            pq.ParquetFile(self.user_ids_path) as file,
            show_progress(description, len(self)) as advance_progress,
        ):
            for record_batch in file.iter_batches(max_user_count):
                user_indices = record_batch["user"].to_numpy()
                user_ids = record_batch["user_id"].cast(pa.string())
                histories = self.sessions.take_rows(user_indices)
                for positions in split_by_event_count(self.corpus, histories, BATCH_EVENTS):
                    yield user_ids.take(positions), self._build_queries(user_indices[positions])
                    advance_progress(len(positions))
                release_mapped_pages()

    def _build_queries(self, user_indices: IntArray) -> Queries:
        """Return the users' histories in the model's item indices and event types, without unknown items."""
        queries = build_history_queries(self.corpus, self.sessions.take_rows(user_indices))
        if queries.event_type_codes is not None:
            model_event_types = self.model.event_types
            model_codes = [
                model_event_types.index(name) if name in model_event_types else MISSING_EVENT_TYPE
                for name in self.corpus.event_type_names
            ]
            queries = replace(queries, event_type_codes=np.array(model_codes)[queries.event_type_codes])
        return queries.remap_items(self._model_item_indices)

    @cached_property
    def _model_item_indices(self) -> IntArray:
        """The model's index of each item of the corpus, or -1 if its policy treats the item as unknown."""
        retriever = self.model.retriever
        corpus_ids = self.corpus.vocabulary["item"]
        model_ids = retriever.item_table["item"]
        uses_inferred_items = self.model.unknown.startswith("attributes")
        usable_ids = model_ids if uses_inferred_items else model_ids[: retriever.learned_count]
        item_indices = find_indices(corpus_ids, usable_ids)
        if (item_indices < 0).all():
            raise DataError(
                f"The model knows no item of the log (such as {corpus_ids[:3].to_pylist()}). "
                f"The model's ids are such as {model_ids[:3].to_pylist()}."
            )
        return item_indices
