"""The forms in which `fit` takes its data: tables of events, sessions, and the matrices that it rejects."""

from itertools import pairwise

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
from sample_logs import ITEM_IDS, ORDER_IDS, ORDERS, TIMES

import trailvec
from trailvec import DataError, SettingsError
from trailvec.pipeline.fit_input import open_fit_input
from trailvec.settings import parse_settings

ORDER_FRAME = pd.DataFrame({"order_id": ORDER_IDS, "code": ITEM_IDS, "time": TIMES})
COUNT_FRAME = pd.crosstab(ORDER_IDS, ITEM_IDS)
INTEGER_ORDERS = [[int(item_id[1:]) + 1 for item_id in order] for order in ORDERS]


def read_sessions(data, **settings):
    """Return the item ids of each session that `fit` would train on, and its notes as one string."""
    with open_fit_input(data, parse_settings(settings)) as fit_input:
        corpus = fit_input.corpus
        item_ids = corpus.vocabulary["item"].take(corpus.tokens).to_pylist()
        return [item_ids[start:stop] for start, stop in pairwise(corpus.offsets)], " ".join(fit_input.notes)


@pytest.mark.parametrize(
    "convert_frame",
    [pd.DataFrame, pl.from_pandas, lambda frame: pl.from_pandas(frame).lazy(), pa.Table.from_pandas],
)
def test_table_is_read_with_the_log_settings(convert_frame):
    sessions, notes = read_sessions(convert_frame(ORDER_FRAME), item="code", where="order_id < 20")
    assert sessions == ORDERS[:20]
    assert "order_id names baskets" in notes


def test_model_of_a_table_has_the_ledger_and_leaves_no_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    frame = ORDER_FRAME.assign(quantity=np.where(ORDER_IDS == 0, -1, 1), product_name=ITEM_IDS + " name")
    model = trailvec.fit(frame, item="code", dim=8, epochs=1, evaluate=False)
    assert list(tmp_path.iterdir()) == []
    assert model.record["ledger"]["dropped"] == {"cancellation": len(ORDERS[0])}
    assert model.labels(["P3"]) == ["P3 name"]
    model.save("model")
    assert trailvec.Model.open("model").similar("P3") == model.similar("P3")


def test_series_of_lists_is_read_as_sessions():
    assert read_sessions(ITEM_IDS.groupby(ORDER_IDS).agg(list))[0] == ORDERS


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (COUNT_FRAME.to_numpy(), "user-item matrix"),
        (COUNT_FRAME.to_numpy().tolist(), "user-item matrix"),
        (COUNT_FRAME.to_numpy() * 2 + 1, "user-item matrix"),
        ((COUNT_FRAME * 4).replace(0, np.nan).to_numpy().tolist(), "user-item matrix"),
        (scipy.sparse.csr_matrix(COUNT_FRAME), "user-item matrix"),
        (scipy.sparse.coo_array(COUNT_FRAME), "user-item matrix"),
        (ORDER_FRAME[["order_id", "code"]].to_numpy(), "rows of events"),
        (ORDER_FRAME.to_numpy(), "rows of events"),
        (ORDER_FRAME.to_records(), "rows of events"),
        (list(zip(ORDER_IDS, ITEM_IDS, strict=True)), "rows of events"),
    ],
)
def test_matrix_is_rejected_with_advice(data, message):
    with pytest.raises(DataError, match=f"{message}.*Pass "):
        trailvec.fit(data)


@pytest.mark.parametrize("orders", [ORDERS, INTEGER_ORDERS])
@pytest.mark.parametrize("to_list", [False, True])
def test_padding_is_dropped_and_counted(orders, to_list):
    padded = pd.DataFrame(map(pd.Series, orders)).to_numpy()
    sessions, notes = read_sessions(padded.tolist() if to_list else padded)
    assert sessions == [list(map(str, order)) for order in orders]
    assert f"{padded.size - len(ITEM_IDS)} entries were dropped" in notes


def test_missing_values_of_an_entry_are_absent_fields():
    entries = [{"item": "a", "time": pd.NaT, "event": np.nan}, {"item": pd.NA}, None, {"item": "b"}]
    assert read_sessions([entries])[0] == [["a", "b"]]


def test_entries_without_interest_are_dropped_unless_requested():
    event_types = {"a": "view", "b": "Dislike", "c": "impression", "d": None}
    session = [{"item": item_id, "event": event_type} for item_id, event_type in event_types.items()]
    sessions, notes = read_sessions([session])
    assert sessions == [["a", "d"]]
    assert "2 entries were not taken as interest: dislike, impression" in notes
    assert read_sessions([session], event_types="view,impression")[0] == [["a", "c"]]
    with pytest.raises(DataError, match="No events are left"):
        read_sessions([session[1:3]])
    with pytest.raises(SettingsError, match="no entry has the key event"):
        read_sessions([["a", "b"]], event_types="view")
