"""The validation cases on which rankers are fitted and compared."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from trailvec.data.cases import Cases
from trailvec.data.corpus import Corpus
from trailvec.data.ragged import FloatArray, IntArray
from trailvec.evaluation.case_ranking import RankingVariant, rank_cases, rank_variants
from trailvec.evaluation.metrics import HIT_RATE, METRIC_K, NDCG, compute_case_metrics, find_target_ranks
from trailvec.evaluation.splits import ListType, map_corpus_to_model
from trailvec.model import Model
from trailvec.model.metadata import MAX_REPEAT_FRACTION
from trailvec.ranking.config import RankerConfig
from trailvec.ranking.tables import RankingTables


@dataclass(frozen=True)
class ValidationSet:
    """A model with the cases on which its rankers are fitted and compared.

    Attributes:
        model: The model whose vectors and statistics the rankers use.
        list_type: The type of list that the cases query.
        cases: Cases in the model's item indices, in random order. The model knows each case's target and at
            least one item of its query.
        thread_count: The number of threads for ranking.
    """

    model: Model
    list_type: ListType
    cases: Cases
    thread_count: int

    @classmethod
    def from_cases(
        cls, model: Model, list_type: ListType, corpus: Corpus, cases: Cases, thread_count: int
    ) -> ValidationSet:
        """Return the set of those `cases`, given in `corpus`'s item indices, whose items `model` knows."""
        cases = cases.remap_items(map_corpus_to_model(model, corpus))
        is_known = (cases.queries.items.lengths > 0)[cases.query_indices] & (cases.targets >= 0)
        return cls(model, list_type, cases.filter_cases(is_known), thread_count)

    @property
    def tables(self) -> RankingTables:
        """The model's ranking tables for this type of list."""
        return self.model.retriever.get_tables(self.list_type.name)

    def with_cases(self, cases: Cases) -> ValidationSet:
        """Return a copy with other `cases`, which are in the model's item indices."""
        return replace(self, cases=cases)

    def take_first_queries(self, count: int) -> ValidationSet:
        """Return a copy with the cases of at most `count` queries, which are a random sample."""
        return self.with_cases(self.cases.take_first_queries(count))

    def rank_items(self, ranker: RankerConfig, k: int = METRIC_K) -> IntArray:
        """Return the item indices that `ranker` lists for each case, shape (cases, k)."""
        return rank_cases(self.model, self.list_type, ranker, self.cases, self.thread_count, k)

    def rank_targets(self, ranker: RankerConfig, k: int = METRIC_K) -> FloatArray:
        """Return each target's rank among `ranker`'s first `k` items, or inf. Shape (cases,)."""
        return find_target_ranks(self.rank_items(ranker, k), self.cases.targets)

    def score_rankers(self, rankers: Sequence[RankerConfig]) -> list[FloatArray]:
        """Return each case's weighted gain, shape (cases,), under each of `rankers`.

        If most targets repeat an item of their query, each other case also gains from the list without the
        query's items. Those lists then weigh as much in total as the ordinary ones.
        """
        cases, is_new = self.cases, ~self.cases.is_repeat
        repeat_weight = cases.weights[cases.is_repeat].sum()
        scores_new_items = is_new.any() and repeat_weight > MAX_REPEAT_FRACTION * cases.weights.sum()
        list_types = [self.list_type]
        if scores_new_items:
            list_types.append(self.list_type.restrict_to_new_items())
        variants = [RankingVariant(list_type, ranker) for list_type in list_types for ranker in rankers]
        lists = rank_variants(self.model, variants, cases, self.thread_count)
        gains = [self._compute_gains(ranker_lists, cases) for ranker_lists in lists[: len(rankers)]]
        if scores_new_items:
            new_cases = cases.filter_cases(is_new)
            new_item_weight = cases.weights.sum() / new_cases.weights.sum()
            for ranker_gains, new_item_lists in zip(gains, lists[len(rankers) :], strict=True):
                new_item_gains = self._compute_gains(new_item_lists[is_new], new_cases)
                ranker_gains[is_new] += new_item_weight * new_item_gains
        return gains

    def select_best_ranker(self, rankers: Iterable[RankerConfig]) -> RankerConfig:
        """Return the one of `rankers` with the highest total gain. The first wins a tie."""
        rankers = list(rankers)
        return rankers[int(np.argmax([gains.sum() for gains in self.score_rankers(rankers)]))]

    def _compute_gains(self, lists: IntArray, cases: Cases) -> FloatArray:
        """Return each case's weight times the list type's own metric, or else times hit rate plus NDCG."""
        metrics = compute_case_metrics(find_target_ranks(lists, cases.targets), cases.target_counts)
        gains = metrics[self.list_type.metric] if self.list_type.metric else metrics[HIT_RATE] + metrics[NDCG]
        return gains * cases.weights


def compute_target_ranks(
    model: Model, list_type: ListType, ranker: RankerConfig, corpus: Corpus, cases: Cases, thread_count: int
) -> FloatArray:
    """Return each target's rank in its list, or inf if it is unlisted or unknown. Shape (cases,).

    The parameters are those of `rank_cases`, except that `cases` are in the item indices of `corpus`.
    """
    model_cases = cases.remap_items(map_corpus_to_model(model, corpus))
    lists = rank_cases(model, list_type, ranker, model_cases, thread_count)
    return find_target_ranks(lists, model_cases.targets)
