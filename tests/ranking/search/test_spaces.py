"""Session vectors, against their definition."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from trailvec.data.ragged import RaggedArray, compute_offsets
from trailvec.ranking.search.spaces import compute_session_vectors


@given(st.lists(st.sampled_from([1, 2, 7, 300, 5000]), min_size=1, max_size=8), st.integers(0, 1000))
def test_session_vectors_are_decayed_sums_independent_of_batch(lengths, seed):
    rng = np.random.default_rng(seed)
    decays = (0.15, 0.9, 1.0)
    vectors = rng.normal(size=(50, 24)).astype(np.float32)
    sessions = RaggedArray(rng.integers(50, size=sum(lengths)), compute_offsets(np.array(lengths)))
    for index, actual in enumerate(compute_session_vectors(sessions, vectors, *decays)):
        session = sessions.take_rows(np.array([index]))
        newest_first = vectors[session.values[::-1]]
        sums = np.array([decay ** np.arange(lengths[index]) @ newest_first for decay in decays])
        np.testing.assert_allclose(actual, sums / np.linalg.norm(sums, axis=1, keepdims=True), atol=1e-4)
        np.testing.assert_array_equal(actual, compute_session_vectors(session, vectors, *decays)[0])
