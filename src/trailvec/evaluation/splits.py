"""Splits a corpus into training, validation and test periods, and samples the cases of a period."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from trailvec.data.cases import Cases, SamplingSpec, sample_neighbour_cases
from trailvec.data.corpus import Corpus
from trailvec.data.queries import QueryType
from trailvec.data.ragged import IntArray, find_indices
from trailvec.model import Model
from trailvec.model.metadata import EvaluationReport
from trailvec.settings import Settings

MIN_EVALUATION_CASES = 50
"""Cases that a period must have to be used for validation or for a test."""
TARGET_VALIDATION_EVENTS, TARGET_TEST_EVENTS = 50_000, 4000
"""Events to which a small log's periods are extended beyond the fraction `holdout`."""
MAX_HOLDOUT_EXTENSION, MAX_PERIOD_FRACTION = 3, 0.3
"""The limits of a period: a multiple of `holdout`, and a fraction of all events."""
MAX_SAMPLED_TIMES = 1_000_000
"""Event times from which quantiles are estimated."""
MAX_DOT_PRODUCTS = 300_000_000
"""Cases times items in one evaluation. Each case scores every item, so a large catalogue gets fewer cases."""
MIN_CASE_LIMIT = 2000
"""The number of cases that MAX_DOT_PRODUCTS always allows."""
TRAINING_LIMIT_FACTOR = 5
"""The factor by which that limit is higher for a ranker's training cases."""
SIMILAR_CASE_FRACTION, MIN_REDUCED_CASES = 0.3, 1000
"""The fraction of the case limit that similar items get, and the count below which it is not reduced."""
NEW_ITEM_CASE_FRACTION = 0.5
"""The fraction of the case limit for the separate evaluation of lists without the query's items."""


@dataclass(frozen=True)
class ListType:
    """One type of list, with the cases and baselines on which it is fitted and evaluated.

    Attributes:
        name: "recommend" or "similar".
        query_type: What a query consists of.
        exclude_seen: Whether a list omits the items of its query.
        baselines: The keys of its baselines in `baselines.BASELINES`.
        sample_cases: Returns a sample of a corpus's cases.
        case_fraction: The factor on the default number of cases.
        metric: The key of the metric that selects rankers and decides the verdict, if not the default.
        relation: The relation whose ranker builds the lists, in place of the deployed one.
    """

    name: str
    query_type: QueryType
    exclude_seen: bool
    baselines: tuple[str, ...]
    sample_cases: Callable[[Corpus, SamplingSpec], Cases]
    case_fraction: float = 1
    metric: str | None = None
    relation: str | None = None

    def restrict_to_new_items(self) -> ListType:
        """Return the type of the same lists without the query's items. Its cases have no repeated target."""
        return replace(self, exclude_seen=True, case_fraction=NEW_ITEM_CASE_FRACTION)


def get_list_types(settings: Settings) -> tuple[ListType, ListType]:
    """Return the list types "recommend" and "similar" for the task of `settings`."""
    task = settings.resolved_task
    recommend = ListType(
        name="recommend",
        query_type=task.query_type,
        exclude_seen=settings.exclude_seen,
        baselines=task.baselines,
        sample_cases=task.sample_cases,
        metric=task.metric,
    )
    similar = ListType(
        name="similar",
        query_type="item",
        exclude_seen=True,
        baselines=("popularity", "cooccurrence"),
        sample_cases=lambda corpus, spec: sample_neighbour_cases(corpus, spec, task.is_ordered),
        case_fraction=SIMILAR_CASE_FRACTION,
    )
    return recommend, similar


def find_split_boundaries(corpus: Corpus, settings: Settings) -> tuple[int, int]:
    """Return the starts of the validation and test periods. The events' items have no effect on them.

    Args:
        corpus: The sessions to split.
        settings: The run's settings, which supply `holdout` and the task.

    Returns:
        Two times in microseconds, or two session indices if `corpus` has no times.
    """
    if task_boundaries := settings.resolved_task.find_split_boundaries(corpus):
        return task_boundaries
    event_count = len(corpus.tokens)
    max_fraction = min(MAX_HOLDOUT_EXTENSION * settings.holdout, MAX_PERIOD_FRACTION)
    validation_fraction = min(max(settings.holdout, TARGET_VALIDATION_EVENTS / event_count), max_fraction)
    test_fraction = min(max(settings.holdout, TARGET_TEST_EVENTS / event_count), max_fraction)
    quantiles = np.array([1 - validation_fraction - test_fraction, 1 - test_fraction])
    if corpus.times is None:
        validation_start, test_start = np.searchsorted(corpus.offsets, quantiles * event_count)
    else:
        times = corpus.times[:: 1 + event_count // MAX_SAMPLED_TIMES]
        validation_start, test_start = np.quantile(times, quantiles, method="higher")
        # If times are dates, both quantiles can fall on one day.
        validation_start = min(validation_start, times[times < test_start].max(initial=times.min()))
    return int(validation_start), int(test_start)


def compute_case_limit(item_count: int) -> int:
    """Return the number of cases that one evaluation may rank if each scores `item_count` items."""
    return max(MIN_CASE_LIMIT, MAX_DOT_PRODUCTS // item_count)


def sample_period_cases(
    corpus: Corpus,
    settings: Settings,
    list_type: ListType,
    since: int,
    until: int | None = None,
    max_training_cases: int = 0,
    is_dense: bool = False,
) -> Cases:
    """Return a seeded sample of the cases whose targets lie in a period, in `corpus`'s item indices.

    Args:
        corpus: The sessions, as `order_for_evaluation` returns them.
        settings: The run's settings, which supply `max_cases`, `seed` and `target`.
        list_type: The type of list to sample cases for.
        since: The period's start, in the unit of `find_split_boundaries`.
        until: The period's exclusive end, or None for the end of the corpus.
        max_training_cases: If positive, the cases are for fitting a ranker, and this replaces `max_cases`.
        is_dense: Whether each basket gives more evaluation cases.
    """
    cost_limit = compute_case_limit(len(corpus.vocabulary))
    if max_training_cases:
        max_cases = min(max_training_cases, TRAINING_LIMIT_FACTOR * cost_limit)
    else:
        max_cases = min(settings.max_cases, cost_limit)
    uses_target = settings.target and list_type.query_type != "item"
    spec = SamplingSpec(
        period_starts=corpus.find_session_stops(since),
        period_stops=corpus.find_session_stops(until),
        max_cases=max(int(max_cases * list_type.case_fraction), min(max_cases, MIN_REDUCED_CASES)),
        rng=np.random.default_rng(settings.seed),
        target_type_mask=corpus.mask_target_event_types(settings.target) if uses_target else None,
        exclude_seen=list_type.exclude_seen,
        for_training=bool(max_training_cases),
        is_dense=is_dense,
    )
    return list_type.sample_cases(corpus, spec)


def build_skipped_report(case_count: int) -> EvaluationReport:
    """Return the report on a test period whose `case_count` is under MIN_EVALUATION_CASES."""
    reason = f"the test period has {case_count} cases, and {MIN_EVALUATION_CASES} are needed"
    return EvaluationReport.from_skip_reason(reason, case_count)


def map_corpus_to_model(model: Model, corpus: Corpus) -> IntArray:
    """Return `model`'s index for each item of `corpus`, or -1 if it lacks the item. Shape (items,)."""
    return find_indices(corpus.vocabulary["item"], model.retriever.item_table["item"]).astype(np.int64)
