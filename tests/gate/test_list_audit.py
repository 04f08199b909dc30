"""The gate's audit of lists and pair rules, and the removal of bots that promote an item."""

from dataclasses import replace

import damage
import numpy as np
import polars as pl
import pyarrow as pa
import pytest
from commands import get_day
from deployment import Deployment, train_version

import trailvec
from trailvec.data.bots import find_bot_events
from trailvec.data.id_map import IdList
from trailvec.errors import DataError
from trailvec.gate.pair_rules import read_pair_rules
from trailvec.model.finalization import finalize_model
from trailvec.ranking.config import build_vector_rankers
from trailvec.settings import parse_settings

RARE_ITEM = "SKU-0000399"


@pytest.fixture(scope="module")
def settings(unevaluated_deployment):
    return parse_settings(unevaluated_deployment.settings)


@pytest.fixture(scope="module")
def clean_version(training_rows, settings):
    return train_version(training_rows, settings)


def build_refresh(version, settings, catalog=None, denied=()):
    """Return a candidate with the vectors of `version`, and another catalogue or other denied items."""
    model = finalize_model(version.model, settings, catalog, IdList(tuple(denied)))
    return replace(version, model=model, holdout_model=None, corpus=None)


def add_to_all_lists(version, item_id):
    """Return `version` with one more dimension, which raises the score of `item_id` for every query."""
    vectors = np.array(version.model.input_vectors)
    is_item = np.array(version.model.items) == item_id
    model = replace(
        version.model,
        input_vectors=np.column_stack([vectors, np.ones(len(vectors), np.float32)]),
        context_vectors=np.column_stack([vectors, np.float32(5) * is_item]),
        rankers=build_vector_rankers("input-context"),
    )
    return replace(version, model=model)


@pytest.mark.parametrize(
    ("session_count", "session_length", "user_count"), [(10, 1900, None), (10, 80, None), (400, 4, 5)]
)
def test_bots_do_not_affect_a_first_version(
    training_rows, settings, clean_version, session_count, session_length, user_count
):
    rows = damage.inject_bots(RARE_ITEM, session_count, session_length, user_count)(training_rows)
    version = train_version(rows, settings)
    report = version.ingestion_report
    assert version.model.digest() == clean_version.model.digest()
    assert report.dropped["bot"] == session_count * session_length
    assert (
        sum(stats.events for stats in report.days) == report.events == clean_version.ingestion_report.events
    )


def test_fit_drops_bots_and_crawlers(training_rows, unevaluated_deployment):
    rows, settings = damage.remove_times(training_rows), unevaluated_deployment.settings
    sessions = rows.group_by("session", maintain_order=True).agg("item")["item"].to_list()
    bots = [[item for step in range(950) for item in (RARE_ITEM, f"SKU-{step % 50:07}")]] * 10
    crawlers = [[f"SKU-{step * 7 % 400:07}" for step in range(1900)]] * 3
    model = trailvec.fit(sessions + bots + crawlers, **settings)
    assert model.digest() == trailvec.fit(sessions, **settings).digest()
    assert "24,700 events" in " ".join(model.metadata.notes)
    assert trailvec.fit(sessions + bots, bot_threshold=0, **settings).items[0] == RARE_ITEM


def test_active_users_and_a_shared_guest_id_are_not_bots(clean_version):
    corpus = clean_version.corpus
    assert not len(find_bot_events(corpus))
    assert not len(find_bot_events(replace(corpus, users=np.where(corpus.users % 3, corpus.users, 0))))


def test_exposure_surge_requires_demand_from_returning_users(training_rows, settings, unevaluated_deployment):
    def run_gate(rows):
        candidate = add_to_all_lists(train_version(rows, settings), RARE_ITEM)
        return unevaluated_deployment.copy_state().submit_candidate(candidate, gate_tolerance=1)

    def add_demand(rows):
        buyer_rows = damage.add_to_every_session(RARE_ITEM)(rows.filter(pl.col("user") < "u0000200"))
        return pl.concat([rows, buyer_rows]).unique()

    decision = run_gate(damage.inject_bots(RARE_ITEM, 30, 2)(training_rows))
    assert decision.reasons[0].startswith(f"Lists: '{RARE_ITEM}' is in")
    assert decision.audit.exposures[0].item == RARE_ITEM
    decision = run_gate(damage.on_days([get_day(14)], add_demand)(training_rows))
    assert not any(RARE_ITEM in reason for reason in decision.reasons)
    assert "viewed or bought it" in " ".join(decision.notes)


def test_refresh_is_rejected_for_a_truncated_catalog_or_long_deny_list(settings, unevaluated_deployment):
    champion, deployment = unevaluated_deployment.references[0], unevaluated_deployment.copy_state()
    items = champion.model.items
    catalog = pa.table({"item": items, "range": [str(int(item[-3:]) // 48) for item in items]})
    assert deployment.submit_candidate(build_refresh(champion, settings, catalog)).status == "promoted"

    def run_refresh(catalog, denied=()):
        return deployment.copy_state().submit_candidate(build_refresh(champion, settings, catalog, denied))

    assert run_refresh(catalog[20:], items[:8]).status == "promoted"
    assert run_refresh(catalog[:39]).reasons[0].startswith("Catalogue: 39 items")
    assert "Coverage: the items that it can show" in " ".join(run_refresh(catalog, items[:300]).reasons)


def test_first_catalog_with_parents_is_accepted_although_lists_get_shorter(settings, unevaluated_deployment):
    champion = unevaluated_deployment.references[0]
    items = champion.model.items
    catalog = pa.table({"item": items, "parent_sku": [f"P{int(item[-3:]) // 80}" for item in items]})
    candidate = build_refresh(champion, settings.with_changes(catalog_parent="parent_sku"), catalog)
    assert len(candidate.model.similar(items[0])) == 4
    assert unevaluated_deployment.copy_state().submit_candidate(candidate).status == "promoted"


def test_lists_of_rare_or_inactive_items_are_rejected(settings, unevaluated_deployment):
    version = unevaluated_deployment.references[0]
    model, corpus = version.model, version.corpus
    odd_items = [item for item in model.items if int(item[-3:]) % 2]

    def get_reasons(version):
        """Gate a refresh that lists the odd items against a champion that denies them."""
        champion = replace(version, model=build_refresh(version, settings, denied=odd_items).model)
        deployment = replace(unevaluated_deployment, references=[champion])
        return " ".join(deployment.submit_candidate(build_refresh(version, settings)).reasons)

    counts = np.where(np.isin(model.items, odd_items), 4, 9)
    rare_model = replace(model, vocabulary=model.vocabulary.set_column(1, "count", [counts]))
    assert "items with under 5 events" in get_reasons(replace(version, model=rare_model))
    # In the second half of the log, each event on an odd item moves to the preceding item.
    is_moved = np.isin(corpus.vocabulary["item"].to_pylist(), odd_items)[corpus.tokens]
    is_moved[: len(is_moved) // 2] = False
    inactive_corpus = replace(corpus, tokens=corpus.tokens - is_moved)
    assert "no recent event" in get_reasons(replace(version, corpus=inactive_corpus))
    assert get_reasons(version) == ""


def test_pair_rules_apply_from_the_first_version(unevaluated_deployment, tmp_path):
    version, path = unevaluated_deployment.references[0], tmp_path / "pairs.csv"
    item = version.model.items[0]
    nearest, *_, farthest = (result.item for result in version.model.similar(item, 399))

    def get_reasons(setting_name, neighbour):
        path.write_text(f"item,neighbour\n{item},{neighbour}\n")
        decision = Deployment(unevaluated_deployment.settings).submit_candidate(
            version, **{setting_name: str(path)}
        )
        return " ".join(decision.reasons)

    assert get_reasons("required_pairs", nearest) == ""
    assert get_reasons("forbidden_pairs", farthest) == ""
    assert "is neighbour 1 of" in get_reasons("forbidden_pairs", nearest)
    assert "not among" in get_reasons("required_pairs", farthest)
    assert "not among" in get_reasons("required_pairs", "007")


def test_pair_file_without_a_neighbour_column_is_rejected(tmp_path):
    (tmp_path / "pairs.csv").write_text("item,other\n1,2\n")
    with pytest.raises(DataError, match="item and neighbour"):
        read_pair_rules(parse_settings({"required_pairs": str(tmp_path / "pairs.csv")}))
