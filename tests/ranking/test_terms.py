"""Tokenization of labels."""

import pyarrow as pa

from trailvec.ranking.terms import MAX_LABEL_CHARACTERS, tokenize_labels


def test_words_after_the_character_limit_are_ignored():
    prefix = "é" * (MAX_LABEL_CHARACTERS - len(" mug")) + " mug"
    words = tokenize_labels(pa.chunked_array([[f"{prefix} teapot", None, "Mug"]]))
    assert words.lengths.tolist() == [2, 0, 1]
    assert words.values[1] == words.values[2]
