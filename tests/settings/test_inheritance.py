"""Inheriting settings, including SQL, from a manifest's recorded values."""

import pytest

from trailvec.errors import DataError
from trailvec.settings import parse_settings
from trailvec.settings.inheritance import drop_default_values, inherit_settings, save_local_sql
from trailvec.utils.redaction import redact_settings


def record_run(store, **values):
    """Return the settings that a manifest records for a run in `store`."""
    settings = parse_settings({"store": store} | values)
    save_local_sql(settings)
    return redact_settings(settings)


def test_inherit_settings_takes_only_named_values_that_the_user_did_not_set():
    recorded = {"dim": 32, "radius": 3, "seed": 7}
    settings = inherit_settings(parse_settings({"dim": 128}), recorded, ["dim", "radius", "epochs"])
    assert settings.model_dump(exclude_unset=True) == {"dim": 128, "radius": 3}


def test_drop_default_values_retains_only_changed_settings():
    assert drop_default_values(redact_settings(parse_settings({"radius": 3, "seed": 0}))) == {"radius": 3}


def test_inherit_settings_restores_sql_that_cannot_contain_a_user_id(tmp_path):
    recorded = record_run(tmp_path, where="quantity > 0")
    assert "quantity" not in recorded["where"]
    settings = inherit_settings(parse_settings({"store": tmp_path}), recorded, ["where"])
    assert settings.where == "quantity > 0"


def test_inherit_settings_names_the_flag_for_sql_that_was_not_saved(tmp_path):
    recorded = record_run(tmp_path, where="user_id <> 'u17'")
    with pytest.raises(DataError, match="Give --log-where"):
        inherit_settings(parse_settings({"store": tmp_path}), recorded, ["where"], "--log-")
