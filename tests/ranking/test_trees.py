"""The evaluation of trees, against LightGBM's own."""

import numpy as np
lazy import lightgbm

from trailvec.ranking.trees import MAX_LEAVES, add_tree_scores, parse_trees


def test_tree_scores_match_lightgbm_in_any_batch():
    rng = np.random.default_rng(0)
    inputs = rng.integers(-8, 8, (600, 4)).astype(np.float32) / 3
    parameters = {"num_leaves": MAX_LEAVES, "min_data_in_leaf": 1, "num_threads": 1, "verbose": -1}
    booster = lightgbm.train(parameters, lightgbm.Dataset(inputs, np.sin(inputs).prod(axis=1)), 6)
    trees = parse_trees(booster.model_to_string(), feature_indices=[3, 2, 1, 0])
    assert np.diff(trees.split_offsets).max() == MAX_LEAVES - 1

    def compute_scores(candidate_count):
        scores = np.ones(candidate_count, np.float32)
        add_tree_scores(trees, inputs[:candidate_count, ::-1].T.copy(), scores)
        return scores

    all_scores = compute_scores(len(inputs))
    np.testing.assert_allclose(all_scores, 1 + booster.predict(inputs), atol=1e-5)
    for candidate_count in (0, 1, 64, 65):
        np.testing.assert_array_equal(compute_scores(candidate_count), all_scores[:candidate_count])
