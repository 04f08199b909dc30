"""Spreadsheets with title rows, several sheets and merged cells."""

import openpyxl
import pandas as pd
import pytest
from ingest_harness import HEADER
from sample_logs import SHOP_ROWS

from trailvec import DataError
from trailvec.data.numbers import PLAIN_NUMBERS_KEY
from trailvec.ingest import read_table
from trailvec.settings import Settings


@pytest.fixture
def workbook():
    """The shop log on two sheets with title rows, after a cover sheet. The id "7" is stored as a number."""
    workbook = openpyxl.Workbook()
    workbook.active.append(["About this export"])
    for name, rows in (("Spring", SHOP_ROWS[:50]), ("Summer", SHOP_ROWS[50:])):
        sheet = workbook.create_sheet(name)
        for row in (["Events"], [], HEADER, *rows):
            sheet.append([7 if cell == "7" else cell for cell in row])
    return workbook


def test_all_log_sheets_are_read_unless_one_is_selected(harness, clean_report, workbook):
    path = harness.directory / "log.xlsx"
    workbook.save(path)
    assert harness.ingest_log(path).digest == clean_report.digest
    assert harness.ingest_log(path, table="Spring").rows == 50
    with pytest.raises(DataError, match="no sheet 'Autumn'"):
        harness.ingest_log(path, table="Autumn")


def test_oversized_sheet_is_rejected(harness, workbook):
    path = harness.directory / "log.xlsx"
    workbook.active["XFD1000000"] = "outlier"
    workbook.save(path)
    with pytest.raises(DataError, match="XFD1000000, past the limit"):
        harness.ingest_log(path)


def test_merged_cell_applies_to_all_of_its_rows(harness):
    path = harness.directory / "log.xlsx"
    orders = pd.DataFrame({"order_id": [1, 1, 2], "sku": ["a", "b", "c"], "quantity": 1})
    orders.set_index(["order_id", "sku"]).to_excel(path)
    harness.ingest_log(path)
    assert harness.sessions == [["a", "b"], ["c"]]


def test_numbers_are_typed_by_the_format_and_not_by_the_path(tmp_path):
    catalog = pd.DataFrame({"id": ["a", "b"], "price": [1.234, 2.345]})
    (tmp_path / "catalogs").mkdir()
    catalog.to_excel(tmp_path / "catalogs" / "products.xlsx", index=False)
    catalog.to_csv(tmp_path / "products.xlsx.csv", index=False)
    assert PLAIN_NUMBERS_KEY in read_table(tmp_path / "catalogs", Settings()).schema.metadata
    assert not read_table(tmp_path / "products.xlsx.csv", Settings()).schema.metadata
