"""Fixtures for the tests of ingestion."""

import pytest
from ingest_harness import IngestHarness, generate_shop_rows, to_csv


@pytest.fixture
def harness(tmp_path):
    return IngestHarness(tmp_path)


@pytest.fixture(scope="session")
def clean_report(tmp_path_factory):
    """The ingestion report of generate_shop_rows() as a plain CSV file."""
    return IngestHarness(tmp_path_factory.mktemp("clean")).ingest_log(to_csv(generate_shop_rows()))
