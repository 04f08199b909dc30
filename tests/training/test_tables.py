"""Operations on aligned tables."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from trailvec.training.kernels.tables import allocate_aligned_zeros, move_rows


@given(st.permutations(range(12)), st.permutations(range(12)))
def test_move_rows_applies_the_permutation(old_rows, new_rows):
    table = allocate_aligned_zeros(12, 3)
    table[:, :3] = np.arange(36).reshape(12, 3)
    original = table.copy()
    move_rows((table,), np.array(old_rows), np.array(new_rows), thread_count=2)
    assert (table[new_rows] == original[old_rows]).all()
