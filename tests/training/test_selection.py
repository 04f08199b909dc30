"""Quickselect agrees with a full sort."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from trailvec.training.statistics.selection import partition_keys


@given(st.lists(st.integers(-20, 20), min_size=1, max_size=60))
def test_smallest_keys_come_first(values):
    for count in range(len(values)):
        keys = np.array(values)
        partition_keys.py_func(keys, count)
        assert sorted(keys[:count]) + sorted(keys[count:]) == sorted(values)
