"""A model as an MLflow pyfunc: its signature, its environment files, and the loader that MLflow calls."""

import json
import platform
from collections import defaultdict
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pandas as pd
from mlflow.exceptions import MlflowException
from mlflow.models import Model as MlflowModel
from mlflow.models import ModelSignature
from mlflow.pyfunc import add_to_model
from mlflow.types import ColSpec, DataType, ParamSchema, ParamSpec, Schema
from mlflow.types.schema import Array

from trailvec.data.id_map import normalize_ids
from trailvec.errors import DataError, TrailvecError
from trailvec.model import Model, Result
from trailvec.model.persistence import read_manifest
from trailvec.ranking.filter_options import FILTER_SPECS, FlatType
from trailvec.registry.strict_inputs import install_input_checks
from trailvec.registry.wheel import write_wheel

MAX_RESULTS = 5_000_000
"""The largest product of rows and k. It exceeds the HTTP server's limit, because a pyfunc scores batches."""
REQUIREMENTS = ("mlflow", "numpy", "pandas", "pyarrow", "pydantic", "threadpoolctl", "faiss-cpu", "numba")
OPTIONAL_COLUMNS = {"events": "event", "times": "time", "sessions": "session"}
"""The columns that hold a value for each of a row's items, with the key that each has in an event."""

_UNSET_VALUES: dict[FlatType, Any] = {"ids": [], "expressions": [], "text": "", "float": -1e30, "integer": -1}
"""MLflow has no optional params, so these sentinels stand for None. Stored signatures hold them too."""
_UNSET_ALLOWED = [""]
"""An empty `allowed` allows no item, so it cannot be the sentinel."""
_FILTER_DEFAULTS = {
    name: _UNSET_VALUES[spec.flat_type] if spec.default is None else spec.default
    for name, spec in FILTER_SPECS.items()
} | {"allowed": _UNSET_ALLOWED}
_MLFLOW_TYPES = {str: "string", int: "long", float: "double", bool: "boolean", list: "string"}


def add_mlflow_files(directory: Path, **fields: Any) -> MlflowModel:
    """Add the files that make a saved model an MLflow model, and return the content of its MLmodel file.

    Args:
        directory: The saved model's directory.
        **fields: Further fields of the MLmodel file, such as run_id.
    """
    # trailvec is not on PyPI, where anyone could register its name, so the requirement is a local wheel.
    requirements = [f"./{write_wheel(directory).name}"]
    requirements += [f"{name}=={version(name)}" for name in REQUIREMENTS]
    (directory / "requirements.txt").write_text("\n".join(requirements) + "\n")
    python_version = platform.python_version()
    environments = {
        "python_env.yaml": {
            "python": python_version,
            "build_dependencies": ["pip"],
            "dependencies": ["-r requirements.txt"],
        },
        "conda.yaml": {
            "channels": ["conda-forge"],
            "dependencies": [f"python={python_version}", "pip", {"pip": requirements}],
        },
    }
    for file_name, environment in environments.items():
        (directory / file_name).write_text(json.dumps(environment, indent=1))  # JSON is valid YAML.
    mlflow_model = MlflowModel(signature=_build_signature(read_manifest(directory).exclude_seen), **fields)
    add_to_model(mlflow_model, __name__, conda_env="conda.yaml", python_env="python_env.yaml")
    mlflow_model.save(directory / "MLmodel")
    return mlflow_model


class Predictor:
    """The object behind MLflow's `PyFuncModel`.

    Attributes:
        model: The model that it queries.
    """

    def __init__(self, model: Model) -> None:
        self.model = model

    def get_raw_model(self) -> Model:
        """Return the trailvec model, for `PyFuncModel.get_raw_model`."""
        return self.model

    def predict(self, requests: pd.DataFrame, params: dict[str, Any] | None = None) -> pd.DataFrame:
        """Return a frame with the same index, whose columns items, scores and sources hold a list each.

        Args:
            requests: One query in each row: the column items, and for recommend any of OPTIONAL_COLUMNS.
            params: `mode`, which is "similar" or "recommend", and the options of that method of `Model`.

        Raises:
            MlflowException: The request is invalid. MLflow's server responds with status 400.
        """
        params = _get_default_params(self.model.exclude_seen) | (params or {})
        try:
            ranked_lists = self._execute_queries(requests, params)
        except TrailvecError as error:
            raise MlflowException.invalid_parameter_value(str(error)) from None
        rows = [
            (
                [result.item for result in results],
                [result.score for result in results],
                [result.source for result in results],
            )
            for results in ranked_lists
        ]
        return pd.DataFrame(rows, columns=["items", "scores", "sources"], index=requests.index)

    def _execute_queries(self, requests: pd.DataFrame, params: Mapping[str, Any]) -> list[list[Result]]:
        id_lists = [normalize_ids(items, "Each row of items") for items in requests["items"]]
        mode, k = params["mode"], params["k"]
        if len(id_lists) * min(k, len(self.model.retriever.id_map)) > MAX_RESULTS:
            raise DataError(f"A request may ask for {MAX_RESULTS:,} results. Lower k or send fewer rows.")
        options = _parse_filter_params(params)
        options |= {"unknown": params["unknown"] or None, "exact": params["exact"], "blend": params["blend"]}
        options["relation"] = params["relation"] or None

        if mode == "recommend":
            queries = self._build_recommend_queries(id_lists, requests)
            return self.model.recommend(queries, k, params["exclude_seen"], **options)
        if mode != "similar":
            raise DataError(f"mode cannot be {mode!r}: choose similar or recommend.")
        if any(len(item_ids) != 1 for item_ids in id_lists):
            raise DataError(
                "Mode similar takes exactly one id in each row. For sessions, set mode to recommend."
            )
        options |= {"score": params["score"] or None}
        return self.model.similar_batch([item_id for (item_id,) in id_lists], k, **options)

    def _build_recommend_queries(self, id_lists: list[list[str]], requests: pd.DataFrame) -> list[list[Any]]:
        """Return a session for each row, or a history for each if any row has the column sessions."""
        if not any(name in requests for name in OPTIONAL_COLUMNS):
            return id_lists
        event_lists = _build_events(id_lists, requests)
        if not any("session" in event for events in event_lists for event in events):
            return event_lists
        if not self.model.takes_histories:
            raise DataError("The column sessions is for users' histories, which need the task personal.")
        return [_group_by_session(events) for events in event_lists]


def _get_default_params(exclude_seen: bool) -> dict[str, Any]:
    """Return the default of every param, for a model whose recommend has the given default."""
    return {
        "mode": "similar",
        "k": 10,
        **_FILTER_DEFAULTS,
        "unknown": "",
        "score": "",
        "relation": "",
        "exclude_seen": exclude_seen,
        "blend": True,
        "exact": False,
    }


def _build_signature(exclude_seen: bool) -> ModelSignature:
    string_array, double_array = Array(DataType.string), Array(DataType.double)
    inputs = [ColSpec(string_array, "items")]
    inputs += [ColSpec(string_array, name, required=False) for name in OPTIONAL_COLUMNS]
    outputs = [
        ColSpec(string_array, "items"),
        ColSpec(double_array, "scores"),
        ColSpec(string_array, "sources"),
    ]
    params = []
    for name, default in _get_default_params(exclude_seen).items():
        shape = (-1,) if isinstance(default, list) else None
        params.append(ParamSpec(name, _MLFLOW_TYPES[type(default)], default, shape))
    return ModelSignature(Schema([*inputs]), Schema([*outputs]), ParamSchema(params))


def _parse_filter_params(params: Mapping[str, Any]) -> dict[str, Any]:
    """Return the filters whose params differ from their defaults, as keyword arguments."""
    filters = {}
    for name, default in _FILTER_DEFAULTS.items():
        # MLflow may pass a list param as a NumPy array.
        value = list(params[name]) if isinstance(default, list) else params[name]
        if value != default:
            filters[name] = value
    return filters


def _build_events(id_lists: list[list[str]], requests: pd.DataFrame) -> list[list[dict[str, Any]]]:
    """Return each row's items as events, with their values from the optional columns."""
    event_lists = [[{"item": item_id} for item_id in item_ids] for item_ids in id_lists]
    for column_name, event_key in OPTIONAL_COLUMNS.items():
        if column_name not in requests:
            continue
        for events, values in zip(event_lists, requests[column_name], strict=True):
            if not pd.api.types.is_list_like(values):  # This row omits the column.
                continue
            if len(values) != len(events):
                raise DataError(
                    f"A row has {len(events)} items and {len(values)} {column_name}. Give one for each item."
                )
            for event, value in zip(events, values, strict=True):
                event[event_key] = value
    return event_lists


def _group_by_session(events: list[dict[str, Any]]) -> list[list[dict[str, Any]]]:
    """Return the events of each session, in order of first appearance, and remove their session keys."""
    sessions = defaultdict(list)
    for event in events:
        sessions[event.pop("session", None)].append(event)
    return list(sessions.values())


def _load_pyfunc(path: str) -> Predictor:
    """Return the predictor for a model's directory. MLflow looks this function up by its name."""
    install_input_checks(__name__)
    return Predictor(Model.open(path))
