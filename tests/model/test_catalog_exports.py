"""Catalogues as shops and spreadsheets export them: column types, numbers, parents and totals rows."""

import json

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import synthetic_models
from synthetic_models import get_ids

from trailvec import DataError, Model
from trailvec.cli import main
from trailvec.model.catalog.table import align_catalog, to_input_catalog
from trailvec.model.finalization import finalize_model
from trailvec.pipeline.catalog_inputs import read_catalog_inputs
from trailvec.ranking.attributes import AttributeTable
from trailvec.ranking.products import Products
from trailvec.settings import parse_settings
from trailvec.utils.redaction import redact_settings

VOCABULARY = pa.table({"item": ["a"], "label": pa.nulls(1, pa.string())})


def load_catalog(source, **settings):
    """Return the table that a model with the one learned item "a" would store."""
    parsed_settings = parse_settings({"catalog": source, **settings})
    return align_catalog(read_catalog_inputs(parsed_settings).catalog, VOCABULARY, parsed_settings)


def load_column(name, cells, **settings):
    """Return the attribute table of a catalogue with one column, whose items are in the order of cells."""
    item_ids = ["a", *(f"b{index:03}" for index in range(1, len(cells)))]
    return AttributeTable(load_catalog(pa.table({"id": item_ids, name: cells}), **settings))


def get_column_values(attributes, name):
    return attributes.get_values(name, np.arange(len(attributes[name].codes)))


def get_values_by_id(catalog, name):
    return dict(
        zip(catalog["item"].to_pylist(), get_column_values(AttributeTable(catalog), name), strict=True)
    )


def list_products(catalog):
    """Return the ids of each product that has several, joined by spaces."""
    products = Products.from_model_parts(catalog, {})
    if products is None:
        return []
    item_ids = np.array(catalog["item"].to_pylist())
    groups = [item_ids[products.codes.values == code] for code in set(products.codes.values)]
    return sorted(" ".join(group) for group in groups if len(group) > 1)


@pytest.fixture
def write_catalog(tmp_path):
    def write_file(text, name="catalog.csv", encoding="utf-8"):
        (tmp_path / name).write_text(text, encoding)
        return tmp_path / name

    return write_file


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["95.50", "1,095.50", "2,000"], [95.5, 1095.5, 2000]),
        (["7,95", "1.095,50", "2.000"], [7.95, 1095.5, 2000]),
        (["9.00 EUR", "EUR 19.50", "€5", "n/a"], [9, 19.5, 5, None]),
        (["1\u202f234,50\xa0€", "12 345 €", "3,5 €"], [1234.5, 12345, 3.5]),
        (["CHF 1\u2019234.50", "Fr. 12.-"], [1234.5, 12]),
        (["₹1,23,456.00", "Rs. 99"], [123456, 99]),
        (["R$ 1.299,90", "R$ 59,90"], [1299.9, 59.9]),
        (["199,00 zł", "12,- zł"], [199, 12]),
        (["-$5.00", "($6.00)", "7.00-", "\u22128", "1e3"], [-5, -6, -7, -8, 1000]),
        (["\uff19\uff15円", "1,200.0円", "10²"], [95, 1200, None]),
        (["0.125", "1.250"], [0.125, 1.25]),
        (["1,234,567", "1,234"], [1234567, 1234]),
        (["007", "12"], ["007", "12"]),
    ],
)
def test_numbers_are_parsed_with_currencies_and_separators(cells, expected):
    attributes = load_column("price", cells)
    assert attributes["price"].type == "number"
    assert get_column_values(attributes, "price") == expected


@pytest.mark.parametrize(
    ("cells", "remedy", "expected"),
    [
        (["1,234", "950"], {"catalog_locale": "en_US"}, [1234, 950]),
        (["1,234", "950"], {"catalog_locale": "fr-FR"}, [1.234, 950]),
        (["1.250", "950"], {"catalog_locale": "de"}, [1250, 950]),
        (["9 EUR", "12 USD"], {"catalog_types": "Price=number"}, [9, 12]),
    ],
)
def test_ambiguous_numbers_are_not_compared_until_a_setting_resolves_them(cells, remedy, expected):
    catalog = load_catalog(pa.table({"id": ["a", "b"], "price": cells}))
    with pytest.raises(DataError, match=f"'price' is ambiguous.*--{next(iter(remedy)).replace('_', '-')}"):
        AttributeTable(catalog)["price"].require_numeric_values()
    assert get_column_values(load_column("price", cells, **remedy), "price") == expected
    inherited = align_catalog(to_input_catalog(catalog), VOCABULARY, parse_settings(remedy))
    assert get_column_values(AttributeTable(inherited), "price") == expected


@pytest.mark.parametrize(
    ("name", "cells", "expected_type", "first_value"),
    [
        ("Tags", ["gold, ring", "sale"], "list", ["gold", "ring"]),
        ("Categories", [r"Food\, drink, Sale", "Toys"], "list", ["Food, drink", "Sale"]),
        ("category_ids", ["12,15", "7"], "list", ["12", "15"]),
        ("shelf", ["7,8,9", "7,8", "8"], "list", ["7", "8", "9"]),
        ("colour", ["red; blue", "blue", "green; red"], "list", ["red", "blue"]),
        ("size", ["S|M", "L"], "list", ["S", "M"]),
        ("brand", ["Acme, Inc.", "Elm, Inc.", "Oak", "Oak"], "category", "Acme, Inc."),
        ("group", ["Food, Drinks > Tea", "Food, Drinks > Jam"], "category", "Food, Drinks > Tea"),
        ("code", ["PEN12", "CUP7", "TOP3"], "category", "PEN12"),
        ("subtitle", ["ring, gold", "gold, ring", "gold"], "text", "ring, gold"),
        ("description", ["Mug | blue, large", "Cup"], "text", "Mug | blue, large"),
    ],
)
def test_column_type_is_inferred(name, cells, expected_type, first_value):
    attributes = load_column(name, cells, catalog_label="")
    assert attributes[name].type == expected_type
    assert get_column_values(attributes, name)[0] == first_value


def test_catalog_types_override_the_inferred_types():
    table = pa.table(
        {"id": ["a", "b"], "tags": ["x, y", "z"], "brand": ["x, y", "z"], "v": ["1 0 0", "0 1 0"]}
    )
    catalog = load_catalog(table, catalog_types="tags=category,brand=list,v=embedding")
    assert catalog.column_names == ["item", "label", "@tags", "@brand", "embedding"]
    assert (catalog["@tags"][0].as_py(), catalog["@brand"][0].as_py()) == (["x, y"], ["x", "y"])
    for catalog_types, message in [("tags=number", "holds none"), ("tag=list", "Did you mean 'tags'")]:
        with pytest.raises(DataError, match=message):
            load_catalog(table, catalog_types=catalog_types)


def test_stored_types_survive_saving_and_inheritance(tmp_path):
    model = synthetic_models.build_model(["a", "b", "c"], np.eye(3))
    table = pa.table({"id": ["a", "b", "c"], "tags": ["x, y", "x", "y"], "price": ["1,250", "0,5", "from 3"]})
    model = finalize_model(model, parse_settings({"catalog_types": "tags=category"}), table)
    assert any("'price' has values that are not numbers" in note for note in model.metadata.notes)
    model.save(tmp_path / "model")
    stored_catalog = Model.open(tmp_path / "model").catalog
    inherited = finalize_model(model, parse_settings({}), to_input_catalog(stored_catalog))
    assert inherited.catalog.equals(model.catalog, check_metadata=True)
    assert get_ids(inherited.similar("b", where="price>1")) == ["a"]


def test_catalog_without_stored_types_ignores_case_and_parses_prices():
    columns = {
        "item": ["a", "b", "c", "d"],
        "label": pa.nulls(4, pa.string()),
        "@brand": [["Émile"], ["E\u0301MILE "], ["émile"], ["Birch"]],
        "@price": [["5.50"], ["1,095.50"], ["7.125"], ["2,000.00"]],
    }
    model = synthetic_models.build_model(columns["item"], np.eye(4))
    model = Model(model.vocabulary, model.input_vectors, model.context_vectors, catalog=pa.table(columns))
    assert sorted(get_ids(model.similar("a", where="brand=ÉMILE"))) == ["b", "c"]
    assert sorted(get_ids(model.similar("a", same="brand"))) == ["b", "c"]
    assert sorted(get_ids(model.similar("a", where="price>1000"))) == ["b", "d"]
    assert get_column_values(model.retriever.attributes, "brand") == [
        "Émile",
        "E\u0301MILE ",
        "émile",
        "Birch",
    ]


@pytest.mark.parametrize(
    ("text", "expected_products", "inherited"),
    [
        pytest.param(
            "ID,SKU,Name,Brand,Parent\n1,p,Shirt,Elm,\n2,a,Small,,p\n3,,Cap,Oak,\n4,b,,,id:3\n5,c,Blue,Ash,id:3\n",
            ["a p", "b c"],
            {"a": "Elm", "b": "Oak", "c": "Ash"},
            id="parent rows by sku or row id",
        ),
        pytest.param(
            "Handle,Title,Brand,Variant SKU\nshirt,Shirt,Elm,a\nshirt,,,'007\nshirt,,,\ncap,Cap,Oak,c\n",
            ["a 007"],
            {"007": "Elm"},
            id="fields on the first row",
        ),
        pytest.param(
            'sku,name,Brand,configurable_variations\na,S,,\nb,M,,\np,Shirt,Elm,"sku=a,size=S|sku=b,size=M"\n',
            ["a b p"],
            {"a": "Elm", "b": "Elm"},
            id="parents list their children",
        ),
        pytest.param(
            "id,title,Brand,item_group_id\na,Red,Elm,2\n1,Blue,,2\n2,Cap,Oak,9\n",
            ["a 1"],
            {"1": None},
            id="group key that equals another id",
        ),
        pytest.param("sku,name,Brand,parent_id\na,Mug,Elm,0\nb,Mug,,0\n", [], {"b": None}, id="zero"),
        pytest.param(
            "sku,name,Brand,parent,handle\na,Chef knife,Elm,Kitchen,wood\nb,Soup pan,,Kitchen,wood\n",
            [],
            {"b": None},
            id="parent category and a physical handle",
        ),
    ],
)
def test_variations_form_a_product_and_inherit(write_catalog, text, expected_products, inherited):
    catalog = load_catalog(write_catalog(text))
    assert list_products(catalog) == expected_products
    assert inherited.items() <= get_values_by_id(catalog, "Brand").items()
    assert list_products(load_catalog(write_catalog(text), catalog_parent="")) == []
    assert (
        list_products(align_catalog(to_input_catalog(catalog), VOCABULARY, parse_settings({})))
        == expected_products
    )


def test_large_item_group_with_unrelated_labels_is_a_category():
    item_ids = ["a", *(f"b{index}" for index in range(59))]
    assert (
        list_products(
            load_catalog(pa.table({"id": item_ids, "name": item_ids, "ItemGroupId": ["TOOLS"] * 60}))
        )
        == []
    )


def test_variant_column_is_not_copied_to_siblings(write_catalog):
    rows = [
        f"h{index},Title {index},{first_id},9\nh{index},,z{index},"
        for index, first_id in enumerate("abcdefghi")
    ]
    catalog = load_catalog(write_catalog("\n".join(["Handle,Title,Variant SKU,Variant Old Price", *rows])))
    assert catalog["label"][-1].as_py() == "Title 8"
    assert get_values_by_id(catalog, "Variant Old Price")["z8"] is None


@pytest.mark.parametrize(
    ("last_row", "is_item"),
    [
        ("Total,,15", False),
        ("Grand total:,5 products,99", False),
        ("5,Summe,15", False),
        ("Yhteensä,,15", False),
        ("f,,14", True),
        ("TOTAL-5,Total,2", True),
    ],
)
def test_totals_row_is_not_an_item(write_catalog, last_row, is_item):
    rows = [f"{item_id},Mug,{price}" for price, item_id in enumerate("abcde", 1)]
    assert len(load_catalog(write_catalog("\n".join(["sku,name,price", *rows, last_row])))) == 5 + is_item


def test_catalog_has_its_own_encoding(write_catalog):
    text = "sku,name\na,Crème brûlée\n"
    assert load_catalog(write_catalog(text), encoding="cp1252")["label"].to_pylist() == ["Crème brûlée"]
    path = write_catalog(text, encoding="cp1252")
    assert load_catalog(path, catalog_encoding="cp1252")["label"].to_pylist() == ["Crème brûlée"]
    with pytest.raises(DataError, match=r"not utf-8 text.*--catalog-encoding cp1252"):
        load_catalog(path, encoding="cp1252")


@pytest.mark.parametrize("build_frame", [pd.DataFrame, pl.DataFrame, pl.LazyFrame, pa.table])
def test_catalog_may_be_a_data_frame(build_frame):
    frame = build_frame({"sku": ["a", "b"], "price": [1.125, None], "tags": [["x", "y"], []]})
    catalog = load_catalog(frame)
    assert get_values_by_id(catalog, "price") == {"a": 1.125, "b": None}
    assert get_values_by_id(catalog, "tags") == {"a": ["x", "y"], "b": []}
    settings = parse_settings({"catalog": frame}).with_changes(dim=8)
    assert settings.catalog.frame is frame
    assert redact_settings(settings)["catalog"] == "(a table in memory)"


def test_inspect_prints_the_types(write_catalog, capsys):
    path = write_catalog('sku,name,price,Tags,weight\na,Mug,"1,095.50","x, y","1,250"\nTotal,,1,,\n')
    assert main(["inspect", "--catalog", str(path), "--json"]) == 0
    summary = json.loads(capsys.readouterr().out)["catalog"]
    types = {name: column["type"] for name, column in summary["columns"].items()}
    assert types == {"price": "number", "Tags": "list", "weight": "category"}
    assert (summary["items"], summary["totals_rows"]) == (1, 1)
    assert main(["inspect", "--catalog", str(path)]) == 0
    output = capsys.readouterr().out
    assert "price   number    1     '1095.50'" in output
    assert "'weight' is ambiguous" in output
