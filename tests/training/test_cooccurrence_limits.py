"""The limits on the work of co-occurrence counting."""

import numpy as np

from trailvec.data.ragged import RaggedArray, compute_offsets
from trailvec.training.statistics import cooccurrence


def test_huge_groups_are_subsampled_and_small_groups_counted_exactly(monkeypatch):
    monkeypatch.setattr(cooccurrence, "MAX_COUNTED_PAIRS", 20_000)
    groups = [[0, 1]] * 50 + [range(2, 1000)] * 3
    offsets = compute_offsets(np.array([len(group) for group in groups]))
    items = RaggedArray(np.concatenate(groups).astype(np.int32), offsets)
    counts = cooccurrence.count_cooccurrences(items, 1000, 10, 1, 20, 1)
    assert (counts.matrix.items[0], counts.unweighted_counts[0], counts.is_row_complete[0]) == (1, 50, True)
    assert np.diff(counts.matrix.offsets).max() == 10
    assert 100 < np.count_nonzero(counts.marginals) < 400
