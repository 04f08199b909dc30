"""The kernels of sparse item matrices, against dense NumPy matrices."""

import numpy as np
from scipy import sparse

from trailvec.ranking.scratch import get_item_scratch
from trailvec.ranking.sparse import SparseItemMatrix, compute_row_products, lookup_pair_values

LEARNED_COUNT = 90
_CSR = sparse.random_array((LEARNED_COUNT,) * 2, density=0.5, format="csr", dtype=np.float32, rng=0)
MATRIX = SparseItemMatrix.from_components(_CSR.indptr.astype(np.int64), _CSR.indices, _CSR.data)
DENSE = np.pad(_CSR.toarray(), (0, 1))
"""The last row and column stand for an inferred item, and for the index -1."""


def test_pair_value_comes_from_either_row():
    first_items, second_items = np.indices((LEARNED_COUNT + 2,) * 2).reshape(2, -1) - 1
    forward, backward = DENSE[first_items, second_items], DENSE[second_items, first_items]
    expected = np.where(forward > 0, forward, backward)
    np.testing.assert_array_equal(lookup_pair_values(MATRIX, first_items, second_items), expected)


def test_row_products_match_dense_ones():
    query_items, candidates = np.array([4, LEARNED_COUNT, 0]), np.arange(LEARNED_COUNT + 1)
    offsets = np.arange(len(query_items) + 1) * len(candidates)
    products = compute_row_products(MATRIX, query_items, np.tile(candidates, len(query_items)), offsets)
    np.testing.assert_allclose(products, (DENSE[query_items] @ DENSE.T).ravel(), rtol=1e-5)
    assert not get_item_scratch(LEARNED_COUNT).any()
