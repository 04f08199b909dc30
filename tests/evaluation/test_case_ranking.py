"""Variants that share their candidates and features list what separate requests do."""

from dataclasses import replace

import numpy as np
import pytest

from trailvec.data.corpus import Corpus
from trailvec.evaluation.case_ranking import RankingVariant, rank_variants
from trailvec.evaluation.splits import get_list_types, sample_period_cases
from trailvec.evaluation.validation import ValidationSet
from trailvec.ingest import ingest_log
from trailvec.ranking import candidate_sharing
from trailvec.ranking.candidates import list_usable_sources
from trailvec.ranking.config import RankerConfig
from trailvec.ranking.features import list_usable_features
from trailvec.ranking.features.session_events import EVENT_TYPE_FEATURES, TIME_FEATURES
from trailvec.settings import Settings
from trailvec.simulation import write_log
from trailvec.training import train_model


@pytest.fixture(scope="module", params=["similar", "personal"])
def validation(request, tmp_path_factory):
    """Cases with times and event types, of sessions or of histories."""
    directory = tmp_path_factory.mktemp("case_ranking")
    settings = Settings(task=request.param, dim=8, epochs=1, threads=1, max_cases=600)
    write_log(directory / "log", 8000, items=200)
    ingest_log(directory / "log", settings, directory / "corpus")
    corpus = Corpus.open(directory / "corpus")
    list_type, _ = get_list_types(settings)
    cases = sample_period_cases(corpus, settings, list_type, since=int(np.median(corpus.times)))
    return ValidationSet.from_cases(train_model(corpus, settings), list_type, corpus, cases, thread_count=2)


def build_variants(validation):
    """Return variants of two rankers with random weights for every usable feature."""
    list_type, tables = validation.list_type, validation.tables
    feature_names = list_usable_features(tables, list_type.query_type)
    assert list_type.query_type == "history" or {*TIME_FEATURES, *EVENT_TYPE_FEATURES} <= {*feature_names}
    sources = list_usable_sources(tables, list_type.query_type, exclude_seen=False)
    first, second = (
        RankerConfig(sources=sources, weights=dict(zip(feature_names, weights, strict=True)), coverage=1)
        for weights in np.random.default_rng(0).normal(0, 0.1, (2, len(feature_names)))
    )
    return [
        RankingVariant(list_type, first),
        RankingVariant(list_type, first, is_ids_only=True),
        RankingVariant(list_type.restrict_to_new_items(), first),
        RankingVariant(list_type, second),
    ]


def test_each_variant_lists_what_its_own_request_does(validation):
    model, cases, variants = validation.model, validation.cases, build_variants(validation)
    variant_lists = rank_variants(model, variants, cases, validation.thread_count)
    assert len({lists.tobytes() for lists in variant_lists}) == len(variants)
    id_queries = replace(cases.queries, times=None, event_type_codes=None)
    for variant, lists in zip(variants, variant_lists, strict=True):
        expected = model.retriever.rank_queries(
            "recommend",
            id_queries if variant.is_ids_only else cases.queries,
            lists.shape[1],
            ranker=variant.ranker,
            exclude_seen=variant.list_type.exclude_seen,
        )
        np.testing.assert_array_equal(lists, expected.item_indices[cases.query_indices])


def test_variants_retrieve_each_query_once(validation, monkeypatch):
    collect_candidates, query_counts = candidate_sharing.collect_candidates, []

    def count_queries(batch, sizes):
        query_counts.append(len(batch.queries))
        return collect_candidates(batch, sizes)

    monkeypatch.setattr(candidate_sharing, "collect_candidates", count_queries)
    variants = [variant for variant in build_variants(validation) if not variant.is_ids_only]
    rank_variants(validation.model, variants, validation.cases, validation.thread_count)
    assert 0 < sum(query_counts) <= len(validation.cases.queries)
