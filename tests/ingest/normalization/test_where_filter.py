"""The `where` setting, on columns that a CSV file supplies as text."""

import pytest

from trailvec import SettingsError

ORDER_LOG = """order_id;sku;Quantity;Unit Price;Cost;zip;time
1;007;10;2,5;9;007;25/03/2024 10:00
1;7;9;10;9;7;25/03/2024 11:00
1;POST;-1;;9;x;01/04/2024 10:00
"""


@pytest.mark.parametrize(
    ("condition", "expected_items"),
    [
        ("quantity > 0", ["007", "7"]),
        ('"Unit Price" > Cost', ["7"]),
        ('Quantity * "Unit Price" between 20 and 30', ["007"]),
        ("sku in (7, 8) or sku like 'P%'", ["7", "POST"]),
        ("zip = '007' or zip <> 7", ["007", "POST"]),
        ("time >= '2024-03-25 10:30'", ["7", "POST"]),
        ('"Unit Price" is null', ["POST"]),
    ],
)
def test_text_column_is_cast_to_the_type_that_its_use_implies(harness, condition, expected_items):
    report = harness.ingest_log(ORDER_LOG, where=condition, drop_cancellations=False)
    assert harness.sessions == [expected_items]
    assert report.dropped == {"where": 3 - len(expected_items)}


@pytest.mark.parametrize(
    ("condition", "expected_message"),
    [("zip > 0", "holds 'x', which is not a number"), ("qty > 0", "qty"), ("true; select 1", "Parser Error")],
)
def test_invalid_condition_is_a_settings_error(harness, condition, expected_message):
    with pytest.raises(SettingsError, match=expected_message):
        harness.ingest_log(ORDER_LOG, where=condition)
