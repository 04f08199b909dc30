"""The report counts the pairs whose count a model does not store."""

import json

import numpy as np
import synthetic_models

from trailvec.data.corpus_encoding import encode_sessions
from trailvec.report import pair_counts
from trailvec.report.explorer import build_explorer_data


def test_every_listed_pair_gets_its_exact_session_count(monkeypatch):
    monkeypatch.setattr(pair_counts, "_SESSION_BATCH_SIZE", 130)
    item_ids = [f"item-{index}" for index in range(30)]
    rng = np.random.default_rng(0)
    sessions = [rng.choice(item_ids[1:], 6).tolist() for _ in range(300)]
    model = synthetic_models.build_model(item_ids, synthetic_models.generate_clustered_vectors(30, 8, 3))
    page = json.loads(build_explorer_data(model, sessions=encode_sessions(sessions)).json)
    checked_counts = []
    for lists in page["lists"].values():
        for item_id, neighbours, counts in zip(page["ids"], lists["indices"], lists["together"], strict=True):
            for neighbour, count in zip(neighbours, counts, strict=True):
                pair = {item_id, page["ids"][neighbour]}
                assert count == (sum(map(pair.issubset, sessions)) if neighbour >= 0 else None)
                checked_counts.append(count)
    assert len(set(checked_counts)) > 10
