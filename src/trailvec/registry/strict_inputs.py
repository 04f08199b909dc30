"""Rejects the request keys, columns and params that MLflow would drop, such as a misspelt `denied`.

MLflow removes them before it calls a model and offers no hook, so this adapter wraps two of its private
functions. The wrappers act only on trailvec's models. tests/registry/test_pyfunc.py has contract tests.
"""

from collections.abc import Collection, Iterable, Mapping
from functools import cache
from importlib import import_module
from typing import Any

import pandas as pd
from mlflow.exceptions import MlflowException


@cache
def install_input_checks(loader_module: str) -> None:
    """Make MLflow reject unknown names for the models that loader_module loads, once per process.

    Args:
        loader_module: The name of the module that the models' MLmodel files name as their loader.
    """
    # The attribute mlflow.pyfunc may be a lazy proxy, and assigning to that would not patch the module.
    pyfunc: Any = import_module("mlflow.pyfunc")
    scoring_server: Any = import_module("mlflow.pyfunc.scoring_server")
    validate_input = pyfunc._validate_prediction_input
    parse_json = scoring_server._parse_json_data

    def validate_input_strictly(
        data: Any, params: Any, input_schema: Any, params_schema: Any, flavor: str | None = None
    ) -> Any:
        if flavor == loader_module:
            _reject_unknown_names("column", _get_column_names(data), input_schema.input_names())
            if isinstance(params, Mapping):
                _reject_unknown_names("param", params, [param.name for param in params_schema.params])
        return validate_input(data, params, input_schema, params_schema, flavor)

    def parse_json_strictly(data: Any, metadata: Any, input_schema: Any) -> Any:
        flavor = metadata.flavors.get(pyfunc.FLAVOR_NAME, {})
        if flavor.get(pyfunc.MAIN) == loader_module:
            data = scoring_server._decode_json_input(data)
            _reject_unknown_names("key", data, [*sorted(scoring_server.SUPPORTED_FORMATS), "params"])
        return parse_json(data, metadata, input_schema)

    pyfunc._validate_prediction_input = validate_input_strictly
    scoring_server._parse_json_data = parse_json_strictly


def _get_column_names(data: Any) -> Iterable[Any]:
    """Return the column names of a frame, a mapping of columns or a list of records."""
    if isinstance(data, pd.DataFrame | Mapping):
        return list(data.keys())
    if isinstance(data, list):
        return [name for record in data if isinstance(record, Mapping) for name in record]
    return []


def _reject_unknown_names(name_type: str, names: Iterable[Any], known_names: Collection[str]) -> None:
    for name in names:
        if name not in known_names:
            raise MlflowException.invalid_parameter_value(
                f"Unknown {name_type} {name!r:.80}. Remove it, or use one of: {', '.join(known_names)}."
            )
