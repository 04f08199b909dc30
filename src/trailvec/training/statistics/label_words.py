"""Index the words of the item labels in the log, each weighted by its rarity."""

import pyarrow as pa
import pyarrow.compute as pc

from trailvec.ranking.attributes import AttributeTable
from trailvec.ranking.content import WORD_ARRAY_NAMES, WORD_SIMILARITY, ItemContent
from trailvec.ranking.tables import NamedArrays
from trailvec.ranking.terms import PLURAL_PATTERN
from trailvec.training.statistics import TrainingPeriod, register_learner


@register_learner("label_words")
def index_label_words(period: TrainingPeriod) -> NamedArrays:
    """Return the CSR arrays of the item-by-word matrix, or nothing if most items lack a label."""
    labels = period.sequences.vocabulary["label"].cast(pa.string())
    if labels.null_count > len(labels) / 2:
        return {}
    singular_labels = pc.replace_substring_regex(labels, PLURAL_PATTERN, r"\1")
    content = ItemContent(pa.table({"label": singular_labels}), AttributeTable(None))
    word_matrix = content.terms.get(WORD_SIMILARITY)
    if word_matrix is None:
        return {}
    return dict(zip(WORD_ARRAY_NAMES, word_matrix[:3], strict=True))
