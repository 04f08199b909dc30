"""Fit the relation rankers on the validation period's labels, and choose whether rare items fall back."""

from dataclasses import replace

import numpy as np

from trailvec.data.corpus import Corpus
from trailvec.evaluation.ranker_training.examples import RankerExamples, collect_examples
from trailvec.evaluation.ranker_training.linear import fit_linear_weights
from trailvec.evaluation.relations.cases import build_rare_item_list_type, build_relation_list_type
from trailvec.evaluation.splits import MIN_EVALUATION_CASES, sample_period_cases
from trailvec.evaluation.validation import ValidationSet
from trailvec.model import Model
from trailvec.ranking.config import RankerConfig
from trailvec.ranking.relations import RELATIONS, get_relation_ranker, has_label_counts
from trailvec.settings import Settings
lazy from trailvec.ranking.features.relation_labels import FITTED_FEATURES

MIN_LABELLED_CASES = 200
"""Validation cases with their target among the candidates. With fewer, a relation keeps its fixed weights."""
MAX_LABELLED_CASES = 20_000
"""Before RELATION_CASE_FRACTION is applied."""
NEGATIVES_PER_CASE = 40
BEST_SELLER_CANDIDATES = 20
MIN_VARYING_FRACTION = 0.2
"""The fraction of the cases in which a feature must vary. A rarer one would get an extreme weight."""


def fit_relations(model: Model, corpus: Corpus, settings: Settings, period: tuple[int, int]) -> Model:
    """Return the model with its fitted relation rankers, and with the rare items' fallback on or off.

    Args:
        model: A holdout model, with its catalogue if it has one. It has seen no event of `period`.
        corpus: The sessions, as `order_for_evaluation` returns them.
        settings: The run's settings.
        period: The start and the exclusive end of the validation period.
    """
    fitted_rankers = {}
    for relation in RELATIONS if has_label_counts(model.arrays) else ():
        list_type = build_relation_list_type(relation, [model], settings)
        cases = sample_period_cases(corpus, settings, list_type, *period, MAX_LABELLED_CASES)
        validation = ValidationSet.from_cases(model, list_type, corpus, cases, settings.thread_count)
        if ranker := _fit_ranker(validation, relation, settings.seed):
            fitted_rankers[relation] = ranker
    ranks_rare_items = not _is_fallback_better(model, corpus, settings, period)
    rankers = {
        name: ranker_set.model_copy(
            update={"deployed": set_rare_item_ranking(ranker_set.deployed, ranks_rare_items)}
        )
        for name, ranker_set in model.rankers.items()
    }
    rankers["similar"] = rankers["similar"].model_copy(update={"relations": fitted_rankers})
    return replace(model, rankers=rankers)


def set_rare_item_ranking(ranker: RankerConfig, ranks_rare_items: bool) -> RankerConfig:
    """Return a copy of `ranker` that ranks low-support queries itself, or leaves them to the fallback."""
    return ranker.model_copy(update={"ranks_rare_items": ranks_rare_items})


def _fit_ranker(validation: ValidationSet, relation: str, seed: int) -> RankerConfig | None:
    """Return the linear ranker that the cases give, or None if there are too few."""
    if len(validation.cases) < MIN_LABELLED_CASES:
        return None
    fixed_ranker = get_relation_ranker(relation, validation.model.arrays, fitted_rankers={})
    # The vector search is the slowest source, and adds few targets to those that the counts propose.
    sources = {key: size for key, size in fixed_ranker.sources.items() if key != "nearest"}
    if relation == "complement":
        sources["best_sellers"] = BEST_SELLER_CANDIDATES
    untrained = fixed_ranker.model_copy(update={"sources": sources, "weights": {relation: 0.0}})
    feature_names = [relation, *FITTED_FEATURES]
    examples = collect_examples(validation, untrained, feature_names, seed, NEGATIVES_PER_CASE)
    if len(examples) < MIN_LABELLED_CASES:
        return None
    weights = fit_linear_weights(_drop_sparse_features(examples))
    changes = {"name": "linear", "weights": weights, "coverage": examples.coverage, "is_pointwise": False}
    return untrained.model_copy(update=changes)


def _drop_sparse_features(examples: RankerExamples) -> RankerExamples:
    """Return `examples` without the features that vary in few cases, as a partial catalogue's prices do."""
    features, starts = examples.features, examples.offsets[:-1]
    is_varying = np.maximum.reduceat(features, starts) > np.minimum.reduceat(features, starts)
    columns = np.flatnonzero(is_varying.mean(axis=0) >= MIN_VARYING_FRACTION)
    names = tuple(examples.feature_names[column] for column in columns)
    return replace(examples, feature_names=names, features=features[:, columns])


def _is_fallback_better(model: Model, corpus: Corpus, settings: Settings, period: tuple[int, int]) -> bool:
    """Return whether rare items' lists gain from the fallback. With too few cases, they are assumed to."""
    list_type = build_rare_item_list_type(model)
    cases = sample_period_cases(corpus, settings, list_type, *period)
    validation = ValidationSet.from_cases(model, list_type, corpus, cases, settings.thread_count)
    if len(validation.cases) < MIN_EVALUATION_CASES:
        return True
    ranker = model.rankers["similar"].deployed
    fallback_gains, own_gains = validation.score_rankers(
        [set_rare_item_ranking(ranker, False), set_rare_item_ranking(ranker, True)]
    )
    return bool(fallback_gains.sum() > own_gains.sum())
