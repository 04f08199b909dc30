"""Ranker examples whose cases share a query."""

import numpy as np
from synthetic_sessions import generate_topic_sessions

from trailvec.data.corpus_encoding import encode_sessions
from trailvec.evaluation.ranker_training.examples import collect_examples
from trailvec.evaluation.splits import get_list_types, sample_period_cases
from trailvec.evaluation.validation import ValidationSet
from trailvec.ranking.config import BaseScorerConfig, RankerConfig
from trailvec.ranking.scoring import generate_candidates
from trailvec.settings import Settings
from trailvec.training import train_model


def test_each_covered_case_of_a_repeated_item_starts_with_its_own_target():
    corpus = encode_sessions(generate_topic_sessions())
    settings = Settings(task="similar", dim=8, epochs=2, threads=1, max_cases=5000, evaluate=False)
    _, list_type = get_list_types(settings)
    cases = sample_period_cases(corpus, settings, list_type, since=0)
    validation = ValidationSet.from_cases(train_model(corpus, settings), list_type, corpus, cases, 1)
    base = BaseScorerConfig(score="input", decay=1)
    ranker = RankerConfig(base=base, sources={"nearest": 10}, weights={"base": 1.0})
    examples = collect_examples(validation, ranker, ["base"], seed=0)

    cases = validation.cases
    assert len(np.unique(cases.queries.items.values)) < 0.9 * len(cases)
    candidate_set = generate_candidates(validation.tables, ranker, cases.queries)
    is_target = candidate_set.candidates.values == cases.targets[candidate_set.query_indices]
    weights = cases.weights[candidate_set.query_indices[is_target]]
    expected = sorted(zip(candidate_set.base_scores[is_target], weights / weights.mean(), strict=True))
    actual = sorted(zip(examples.features[examples.offsets[:-1], 0], examples.weights, strict=True))
    assert 0 < len(expected) < len(cases)
    np.testing.assert_allclose(actual, expected)
