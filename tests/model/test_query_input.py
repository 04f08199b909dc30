"""A query's events and ids are read as those of a log are."""

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from synthetic_models import with_metadata

from trailvec import UnknownItemError
from trailvec.data.corpus_encoding import encode_sessions
from trailvec.model.user_lists import UserRecommender


@pytest.mark.parametrize("event_type", ["dislike", "Impression", "remove_from_cart"])
def test_event_without_interest_has_no_effect(plain_model, event_type):
    liked_id, other_id = plain_model.items[:2]
    session = [liked_id, {"item": other_id, "event": event_type}]
    assert plain_model.recommend([session, [other_id]]) == plain_model.recommend([[liked_id], [other_id]])

    requested_model = with_metadata(plain_model, settings={"event_types": [event_type.lower()]})
    assert requested_model.recommend([session]) == plain_model.recommend([[liked_id, other_id]])


def test_missing_values_are_ignored(plain_model):
    item_id = plain_model.items[0]
    session = [{"item": item_id, "time": pd.NaT}, None, float("nan")]
    assert plain_model.recommend([session]) == plain_model.recommend([[item_id]])


def test_id_variant_resolves_only_under_join_twins(plain_model):
    item_id = plain_model.items[0]
    variant_id = f" {item_id.upper()}"
    with pytest.raises(UnknownItemError):
        plain_model.similar(variant_id)
    model = with_metadata(plain_model, settings={"join_twins": True})
    assert model.similar(variant_id) == model.similar(item_id)
    assert model.recommend([[variant_id, "\ud800"]]) == model.recommend([[item_id]])


def test_integer_user_id_matches_a_float_only_under_join_twins(plain_model, tmp_path):
    path = tmp_path / "users.parquet"
    pq.write_table(pa.table({"user": [0, 1, 2], "user_id": ["17850.0", "7", "Ann"]}), path)
    corpus = encode_sessions([["a"]])
    assert UserRecommender(plain_model, corpus, path).find_user_index("17850") is None
    recommender = UserRecommender(with_metadata(plain_model, settings={"join_twins": True}), corpus, path)
    assert list(map(recommender.find_user_index, ["17850", "7.0", "ann"])) == [0, 1, None]
