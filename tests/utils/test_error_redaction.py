"""What a stored error message keeps."""

import errno
import importlib
import os
import sys

import pyarrow as pa
import pytest

from trailvec.errors import DataError, SettingsError
from trailvec.ingest import ingest_log
from trailvec.settings import parse_settings
from trailvec.utils.error_redaction import redact_error_message, register_column_names


def test_fixed_text_is_kept_and_values_are_dropped():
    with pytest.raises(SettingsError) as raised:
        parse_settings({"SENTINEL 4711": 1})
    assert redact_error_message(raised.value).startswith("SettingsError: Unknown setting '…'. Did you mean ")
    assert redact_error_message(KeyError("SENTINEL", [4711, sys.version.upper()])) == "KeyError"


def test_literals_of_a_host_package_with_a_similar_name_are_dropped(tmp_path, monkeypatch):
    (tmp_path / "shop_trailvec").mkdir()
    (tmp_path / "shop_trailvec" / "job.py").write_text('SECRET = "SENTINEL 4711"')
    monkeypatch.syspath_prepend(tmp_path)
    job = importlib.import_module("shop_trailvec.job")
    assert "SENTINEL" not in redact_error_message(ValueError(job.SECRET))


def test_system_text_is_kept_without_the_path():
    error = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), "/data/SENTINEL.csv")
    assert redact_error_message(error) == f"OSError: … {os.strerror(errno.ENOSPC)}: '…'"


def test_counts_and_column_names_are_kept_and_ids_are_not():
    register_column_names(["Shopper", "ann@example.com", "u4711"])
    error = DataError("1,200 of 5,000 rows (24%) 4711 Shopper ann@example.com u4711 Shopper.4711 item@x")
    assert redact_error_message(error) == "DataError: 1,200 of 5,000 rows (24%) … Shopper …"


def test_failed_condition_tells_its_cause_and_the_columns(tmp_path):
    log = pa.table(
        {"user": ["u1", "u1"], "item": ["a", "b"], "time": ["2025-03-01"] * 2, "Region": ["n", "s"]}
    )
    with pytest.raises(SettingsError) as raised:
        ingest_log(log, parse_settings({"where": "SENTINEL = 4711"}), tmp_path)
    message = redact_error_message(raised.value)
    assert "It names an unknown column" in message
    assert message.endswith("The columns are: user, item, time, Region.")
    assert "SENTINEL" not in message
    assert "4711" not in message
