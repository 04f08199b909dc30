"""The results of a batch are lists, and convert to a table."""

import pickle

COLUMNS = ["query", "rank", "item", "score", "source", "label"]


def list_expected_rows(model, queries, result_lists):
    return [
        (query, rank, result.item, result.score, result.source, model.labels([result.item])[0])
        for query, results in zip(queries, result_lists, strict=True)
        for rank, result in enumerate(results, 1)
    ]


def test_similar_items_convert_to_a_table_in_each_library(catalog_model):
    item_ids = [catalog_model.items[5], "unknown", catalog_model.items[0]]
    result_lists = catalog_model.similar_batch(item_ids, k=50, unknown="skip")
    expected_rows = list_expected_rows(catalog_model, item_ids, result_lists)
    assert len(expected_rows) == 100
    assert result_lists.to_arrow().column_names == COLUMNS
    assert result_lists.to_pandas()["item"].tolist() == [row[2] for row in expected_rows]
    assert result_lists.to_polars().rows() == expected_rows


def test_session_is_identified_by_its_index(catalog_model):
    result_lists = catalog_model.recommend([catalog_model.items[:2], []], k=3, fields=["label"])
    assert result_lists.to_polars().rows() == list_expected_rows(catalog_model, [0, 1], result_lists)


def test_empty_batch_has_the_columns(plain_model):
    table = plain_model.similar_batch([]).to_arrow()
    assert (table.column_names, len(table)) == (COLUMNS, 0)


def test_results_are_pickled_as_a_plain_list(plain_model):
    result_lists = plain_model.similar_batch(plain_model.items[:2])
    unpickled = pickle.loads(pickle.dumps(result_lists))
    assert type(unpickled) is list
    assert unpickled == result_lists
