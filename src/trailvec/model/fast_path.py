"""`Model.similar` for one id with no filter, which skips the batch machinery."""

from trailvec.model.paging import validate_k
from trailvec.model.results import RESULT_CLASSES, Result
from trailvec.model.retriever import Retriever
from trailvec.ranking.filters import Filters
from trailvec.ranking.search.exact import find_nearest_to_item

_NO_FILTERS = Filters()


def find_similar_unfiltered(retriever: Retriever, item_id: str, k: int, blend: bool) -> list[Result] | None:
    """Return an item's neighbours by a fast path, or None if the query needs `Retriever.rank_queries`.

    The fast path covers one learned item with sufficient support, ranked by exact vector search.

    Args:
        retriever: The model's retriever.
        item_id: The query item.
        k: The number of results.
        blend: As for `Retriever.get_ranker`.
    """
    if (
        retriever.get_ranker("similar", blend).sources
        or retriever.model.indexes
        or (blend and retriever.products)
    ):
        return None
    (item_index,) = retriever.id_map.lookup_indices([item_id]).tolist()
    if not 0 <= item_index < retriever.learned_count:
        return None
    if blend and retriever.counts[item_index] < retriever.eligibility.get_low_support_threshold(_NO_FILTERS):
        return None
    neighbour_indices, scores = find_nearest_to_item(
        retriever.get_space("similar"),
        item_index,
        validate_k(k),
        retriever.eligibility.get_excluded_indices(bool(blend)),
    )
    result_classes = [RESULT_CLASSES[index >= retriever.learned_count] for index in neighbour_indices]
    id_score_pairs = zip(retriever.id_map.lookup_ids(neighbour_indices), scores, strict=True)
    return list(map(tuple.__new__, result_classes, id_score_pairs, strict=False))
