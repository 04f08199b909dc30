"""Find items by their labels."""

import pyarrow as pa
import pyarrow.compute as pc

from trailvec.model.model import Model


def find_items_by_label(model: Model, text: str, exact_match: bool) -> list[str]:
    """Return the ids of the items whose label matches, ignoring letter case, most frequent first.

    Args:
        model: The model whose items are searched.
        text: The search text.
        exact_match: True if a label must equal the text, and False if it must contain each of its words.
    """
    item_table = model.retriever.item_table
    labels = pc.utf8_lower(pc.utf8_trim_whitespace(item_table["label"].cast(pa.string())))
    # A command-line argument may hold lone surrogates, which Arrow rejects.
    valid_text = text.encode(errors="replace").decode()
    search_text = pc.utf8_lower(valid_text.strip()).as_py()
    if exact_match:
        is_match = pc.equal(labels, search_text)
    else:
        is_match = pc.is_valid(labels)
        for word in search_text.split():
            is_match = pc.and_(is_match, pc.match_substring(labels, word))
    item_ids: list[str] = item_table["item"].filter(is_match).to_pylist()
    return item_ids
