"""Following an experiment in the registry, and loading its variants."""

from pathlib import Path

from commands import run_command

import trailvec
from trailvec.serving.reloading import ModelLocator
from trailvec.serving.variants import ExperimentReloader
from trailvec.settings import parse_settings


def test_file_variant_is_served_until_the_stop_and_survives_a_registry_outage(champion):
    item_ids = trailvec.load().items
    Path("widget.csv").write_text(f"item,rank,neighbour\n{item_ids[0]},1,{item_ids[-1]}\n")
    locator = ModelLocator("champion", parse_settings({}), Path("shared").resolve(), is_shared=False)
    reloader = ExperimentReloader(locator)
    assert reloader.loaded is None

    run_command("experiment", "start", "a", "--control", "widget.csv", "--treatment", "champion")
    Path("widget.csv").unlink()
    reloader.reload_if_changed()
    assert reloader.problem is None
    assert reloader.loaded.models["control"].similar(item_ids[0], 1)[0].item == item_ids[-1]
    assert reloader.loaded.models["treatment"].metadata.model_version == 1

    run_command("experiment", "stop")
    database = Path(".trailvec/mlflow.db")
    content = database.read_bytes()
    database.write_text("corrupt")
    restarted = ExperimentReloader(locator)
    assert restarted.loaded.experiment == reloader.loaded.experiment
    assert "Cannot follow the experiments" in restarted.problem

    database.write_bytes(content)
    restarted.reload_if_changed()
    assert (restarted.loaded, restarted.problem) == (None, None)
