"""Charges and adjustments among a log's items are pointed out, with the line that denies them."""

import tomllib

import pyarrow as pa

from trailvec.cli import main
from trailvec.ingest.non_products import find_non_products

NON_PRODUCT_LABELS = [
    "DOTCOM POSTAGE",
    "Manual",
    "Next Day Carriage",
    "AMAZON FEE",
    "Bank Charges",
    "Discount",
]
PRODUCT_LABELS = [
    "BABY CARRIAGE",
    "Manual coffee grinder",
    "TOFFEE",
    "Shipping box",
    "POST BOX",
    "Quick charge",
]


def test_only_complete_names_of_charges_match():
    labels = NON_PRODUCT_LABELS + PRODUCT_LABELS
    vocabulary = pa.table({"item": labels, "count": range(len(labels), 0, -1), "label": labels})
    assert find_non_products(vocabulary)["label"].to_pylist() == NON_PRODUCT_LABELS


def test_inspect_prints_a_line_that_denies_them(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "log.csv").write_text(
        'order_id,sku,description\n1,a,Mug\n1,"P""1",POSTAGE\n1,shipping_fee,\n'
    )
    assert main(["inspect", "log.csv"]) == 0
    [line] = [line for line in capsys.readouterr().out.splitlines() if "denied =" in line]
    assert tomllib.loads(line) == {"denied": ['P"1', "shipping_fee"]}

    (tmp_path / "trailvec.toml").write_text(line)
    assert main(["inspect", "log.csv"]) == 0
    assert "denied =" not in capsys.readouterr().out
