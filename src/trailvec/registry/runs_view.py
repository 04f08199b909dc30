"""The columns with which MLflow's runs table compares a model's runs."""

import json
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from mlflow.exceptions import MlflowException

from trailvec.registry import CHAMPION_ALIAS
from trailvec.registry.connection import WORKFLOW_QUERY, MlflowConnection
from trailvec.registry.versions import ALIAS_TAG

_VIEW_NAME = "trailvec"
_MAX_COMPARED_RUNS = 100
_MAX_SETTING_COLUMNS = 6
_PARENT_TAG = "mlflow.parentRunId"
_HIDDEN_SETTINGS = ("store", "threads")
"""These do not affect a run's metrics."""
_CHARACTER_PIXELS = 7
_PADDING_PIXELS = 30
_MIN_COLUMN_PIXELS = 92


class RunsView(NamedTuple):
    """A view of the runs table.

    Attributes:
        experiment_id: The MLflow experiment, or None if the model has no runs.
        state: The view, in the form in which MLflow's UI stores it.
        page: The URL fragment of the table.
        shared_page: The fragment that also applies the view, if that could be saved on the server.
    """

    experiment_id: str | None
    state: dict[str, object]
    page: str
    shared_page: str


def save_runs_view(connection: MlflowConnection, metrics: Sequence[str]) -> RunsView:
    """Return a view of the gate status, metrics and differing settings, and add it to MLflow's Views menu.

    Args:
        connection: The model's connection.
        metrics: The metrics to show, of those that any recent run has.
    """
    client = connection.client
    experiment = client.get_experiment_by_name(connection.experiment_name)
    if experiment is None:
        return RunsView(None, {}, "#/experiments", "#/experiments")
    runs = client.search_runs([experiment.experiment_id], max_results=_MAX_COMPARED_RUNS)
    columns = _select_columns(runs, metrics, list(type(connection.settings).model_fields))
    state: dict[str, object] = {
        "selectedColumns": columns,
        "columnOrder": columns,
        "columnWidths": {column: _get_column_width(column) for column in columns},
        "runsPinned": [run.info.run_id for run in runs if CHAMPION_ALIAS in run.data.tags.get(ALIAS_TAG, "")],
        "runsExpanded": {run.data.tags[_PARENT_TAG]: True for run in runs if _PARENT_TAG in run.data.tags},
    }
    page = shared_page = f"#/experiments/{experiment.experiment_id}/runs?{WORKFLOW_QUERY}"
    saved_view = {"name": _VIEW_NAME, "createdAt": time.time_ns() // 10**6, "state": json.dumps(state)}
    with suppress(MlflowException):  # A user with read-only access cannot save it.
        tag = f"mlflow.sharedViewState.{_VIEW_NAME}"
        client.set_experiment_tag(experiment.experiment_id, tag, json.dumps(saved_view))
        shared_page += f"&viewStateShareKey={_VIEW_NAME}"
    return RunsView(experiment.experiment_id, state, page, shared_page)


def _get_column_width(column: str) -> int:
    """Return the pixels that show the complete name in a column id such as metrics.`loss`."""
    _, name, _ = column.split("`")
    return max(_MIN_COLUMN_PIXELS, _PADDING_PIXELS + _CHARACTER_PIXELS * len(name))


def _select_columns(runs: Sequence[Any], metrics: Sequence[str], setting_names: Sequence[str]) -> list[str]:
    """Return the column ids for MLflow's `runs`. The settings come last, since their number varies."""
    version_params = [run.data.params for run in runs if "version" in run.data.tags]
    trial_params = [run.data.params for run in runs if _PARENT_TAG in run.data.tags]
    # A search varies many settings, which must not push those that differ between versions off the screen.
    differing_names = list(
        dict.fromkeys(
            name
            for compared_params in (version_params, version_params + trial_params)
            for name in setting_names
            if len({params[name] for params in compared_params if name in params}) > 1
            and name not in _HIDDEN_SETTINGS
        )
    )
    return [
        *(f"tags.`{name}`" for name in (ALIAS_TAG, "gate")),
        *(f"metrics.`{name}`" for name in metrics if any(name in run.data.metrics for run in runs)),
        *(f"params.`{name}`" for name in differing_names[:_MAX_SETTING_COLUMNS]),
        *(["tags.`error`"] if any("error" in run.data.tags for run in runs) else []),
    ]
