"""The Arrow encoding of text sessions equals the general one, and leaves all other input to it."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from trailvec.data.corpus_encoding import encode_sessions, encode_text_sessions


@given(st.lists(st.lists(st.sampled_from(["a", "b", "10", "9", "é", " a"]))).filter(any))
def test_text_sessions_give_the_general_corpus(sessions):
    corpus, expected = encode_text_sessions(sessions), encode_sessions(sessions)
    assert corpus.vocabulary == expected.vocabulary
    np.testing.assert_array_equal(corpus.tokens, expected.tokens, strict=True)
    np.testing.assert_array_equal(corpus.offsets, expected.offsets, strict=True)


@pytest.mark.parametrize(
    "session",
    [[7], [2**70], [b"b"], [None], [float("nan")], [""], ["nan"], [{"item": "b"}], [["b"]], {"b"}, "b", None],
)
def test_other_input_is_not_encoded(session):
    assert encode_text_sessions([["a", "b"], session]) is None
