"""Every setting, declared once. Flags, TOML keys, keyword arguments and MLflow params derive from here."""

import difflib
import tomllib
from collections.abc import Mapping
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from trailvec.errors import SettingsError
from trailvec.settings.log import LogSettings, SessionSettings
from trailvec.settings.retrieval import RetrievalSettings
from trailvec.settings.run import RunSettings
from trailvec.settings.training import EvaluationSettings, TrainingSettings
from trailvec.tasks import DEFAULT_TASK, Task, get_tasks
from trailvec.utils.redaction import redact_urls

SETTINGS_GROUPS = (
    LogSettings,
    SessionSettings,
    TrainingSettings,
    EvaluationSettings,
    RetrievalSettings,
    RunSettings,
)
REFRESH_SETTINGS = frozenset(
    [*RetrievalSettings.model_fields, *RunSettings.model_fields, "threads", "encoding"]
) - {"log", "warm_start", "align", "write_pairs", "dask_scheduler"}
"""The settings that `refresh` can change without training."""
DEFAULT_SETTINGS_FILE = Path("trailvec.toml")

# Other libraries' names for these settings. They are suggested in error messages, and never accepted.
SETTING_SUGGESTIONS = {
    **dict.fromkeys(("vector_size", "size", "factors", "dimensions"), "dim"),
    **dict.fromkeys(("alpha", "lr"), "learning_rate"),
    **dict.fromkeys(("iter", "iterations"), "epochs"),
    "window": "radius",
    "ns_exponent": "noise_exponent",
    "sample": "subsample",
    "workers": "threads",
    "random_state": "seed",
}


class Settings(
    RunSettings, RetrievalSettings, EvaluationSettings, TrainingSettings, SessionSettings, LogSettings
):
    """The settings of all groups, in one flat namespace."""

    def with_changes(self, **changes: Any) -> Settings:
        """Return a validated copy with these changes. Unset settings stay unset, and so follow a new task."""
        return parse_settings(self.model_dump(exclude_unset=True) | changes)


def parse_settings(values: Mapping[str, Any]) -> Settings:
    """Return the settings that values specify, by name, as Python objects or as text.

    Raises:
        SettingsError: With one sentence for each invalid or unknown setting.
    """
    try:
        return Settings.model_validate(dict(values))
    except ValidationError as error:
        # An invalid task also fails every default that depends on it, which adds no information.
        details = [detail for detail in error.errors() if detail["type"] != "default_factory_not_called"]
        sentences = dict.fromkeys(map(_describe_error, details))
        raise SettingsError(" ".join(sentences)) from None


@cache
def describe_default(name: str) -> str:
    """Return the default of the setting with this name as --help shows it, or "" if it has none."""
    if name in Task.defaults:
        defaults = {task_name: str(task.defaults[name]).lower() for task_name, task in get_tasks().items()}
        common_default = defaults[DEFAULT_TASK]
        exceptions = [
            f"{task_name}: {value}" for task_name, value in defaults.items() if value != common_default
        ]
        return "; ".join([common_default, *exceptions])
    if isinstance(Settings.model_fields[name].default, timedelta):
        return f"{Settings.model_fields[name].default / timedelta(days=1):g}d"
    default = parse_settings({}).model_dump(mode="json", include={name}).get(name)
    if isinstance(default, bool):
        return str(default).lower()
    if isinstance(default, list):
        return ",".join(default)
    return "" if default in (None, {}) else str(default)


def read_settings_file(path: Path) -> dict[str, Any]:
    """Return the unvalidated contents of the TOML file at path."""
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise SettingsError(f"Cannot read the settings file {path}: {error}.") from None


def _describe_error(detail: ErrorDetails) -> str:
    """Return a validation error as a sentence that names the setting, without a URL's credentials."""
    message = detail["msg"].removeprefix("Value error, ").rstrip(".")
    if not detail["loc"]:
        return f"{message}."
    name = str(detail["loc"][0])
    if detail["type"] == "extra_forbidden":
        closest_name = difflib.get_close_matches(name.lower(), Settings.model_fields, n=1, cutoff=0)[0]
        return f"Unknown setting {name!r}. Did you mean {SETTING_SUGGESTIONS.get(name, closest_name)!r}?"
    value_text = redact_urls(repr(detail["input"]))
    return f"{name} cannot be {value_text}: {message[0].lower()}{message[1:]}."
