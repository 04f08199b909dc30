"""Ridge regression from sparse features."""

import numpy as np
from scipy import sparse

from trailvec.model.catalog.ridge import RIDGE_PENALTY, FeatureRows, solve_ridge

FEATURES = sparse.random_array((200, 30), density=0.2, format="csr", dtype=np.float32, rng=0)


def test_coefficients_match_the_closed_form():
    targets, dense = np.random.default_rng(0).standard_normal((200, 9), np.float32), FEATURES.toarray()
    expected = np.linalg.solve(dense.T @ dense + RIDGE_PENALTY * np.eye(30), dense.T @ targets)
    np.testing.assert_allclose(solve_ridge(FeatureRows.from_matrix(FEATURES), targets), expected, atol=1e-3)


def test_zero_targets_give_zero_coefficients():
    assert not solve_ridge(FeatureRows.from_matrix(FEATURES), np.zeros((200, 4), np.float32)).any()
