"""Reloading of a served directory."""

from dataclasses import replace

from synthetic_models import with_metadata

from trailvec.serving.reloading import ModelLocator, ModelReloader
from trailvec.settings import parse_settings


def test_overwritten_directory_is_reloaded_unless_warm_up_fails(plain_model, tmp_path):
    directory = tmp_path / "model"
    with_metadata(plain_model, model_version=1).save(directory)
    locator = ModelLocator(str(directory), parse_settings({}), tmp_path, is_shared=False)
    locator.record_last_good(directory)
    reloader = ModelReloader(locator)

    with_metadata(replace(plain_model, arrays={}), model_version=2).save(directory)
    reloader.reload_if_changed()
    assert reloader.version == 1
    assert "failed its warm-up queries" in reloader.problem

    with_metadata(plain_model, model_version=3).save(directory)
    reloader.reload_if_changed()
    assert (reloader.version, reloader.problem) == (3, None)
