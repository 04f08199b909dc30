"""Consecutive pages of any list neither repeat nor skip an item."""

from functools import partial

import pytest
from synthetic_models import build_model, generate_clustered_vectors, get_ids

from trailvec.errors import DataError
from trailvec.model.finalization import finalize_model
from trailvec.settings import Settings

QUERIES = {
    "similar": lambda model, **options: model.similar("boots-0", **options),
    "vector": lambda model, **options: model.similar(
        model.retriever.get_space("similar").queries[3], **options
    ),
    "recommend": lambda model, **options: model.recommend([["boots-0", "socks-1"]], **options)[0],
    "trending": lambda model, **options: model.get_trending(**options),
    "rank": lambda model, **options: model.rank_candidates(["boots-0"], ["x", *model.items, "y"], **options),
}


def read_pages(query, page_size, result_count):
    return [
        result for offset in range(0, result_count, page_size) for result in query(k=page_size, offset=offset)
    ]


@pytest.mark.parametrize("name", QUERIES)
@pytest.mark.parametrize(
    "filters", [{}, {"where": "colour=red"}, {"cap": {"category": 7}, "boost": {"colour": {"red": 3}}}]
)
def test_pages_concatenate_to_the_complete_list(catalog_model, name, filters):
    query = partial(QUERIES[name], catalog_model, **filters)
    expected = query(k=1000)
    assert len(expected) > 20
    assert read_pages(query, 9, 150) == expected


def test_pages_after_an_approximate_first_page_lose_nothing():
    model = build_model(list(map(str, range(10_000))), generate_clustered_vectors(10_000, 15, 60))
    model = finalize_model(model, Settings(index="approximate"))
    item_ids = model.items[:400]
    list_pairs = zip(
        model.similar_batch(item_ids, 10), model.similar_batch(item_ids, 10, exact=True), strict=True
    )
    inexact_ids = [item for item, (first, exact) in zip(item_ids, list_pairs, strict=True) if first != exact]
    assert inexact_ids
    for item in inexact_ids[:5]:
        paged_ids = get_ids(read_pages(partial(model.similar, item), 10, 40))
        assert len(set(paged_ids)) == 40
        assert set(paged_ids) >= set(get_ids(model.similar(item, 30, exact=True)))


@pytest.mark.parametrize("offset", [-1, 1.5, True])
def test_invalid_offset_is_rejected(catalog_model, offset):
    with pytest.raises(DataError, match="offset cannot be"):
        catalog_model.similar("boots-0", offset=offset)
