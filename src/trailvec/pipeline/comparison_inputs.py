"""Resolve the models of a comparison, and the settings with which its log is read."""

from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path

from trailvec.errors import DataError
from trailvec.evaluation.baselines import BASELINES
from trailvec.evaluation.verdict import IDS_ONLY_NAME
from trailvec.model.persistence import read_manifest
from trailvec.registry import loading
from trailvec.settings import Settings
from trailvec.settings.inheritance import LOG_FORMAT_SETTINGS, drop_default_values, inherit_settings
from trailvec.utils.redaction import SQL_SETTINGS

CASE_SETTINGS = ("task", "exclude_seen", "target")
"""The settings that define the test cases."""


@dataclass(frozen=True)
class ComparisonInputs:
    """The models to compare.

    Attributes:
        paths: Each version's directory or external model's file, by display name. The first is the subject.
        since: The time from which the external models have seen no event.
        report_path: Where to write the HTML report on the first two models, if anywhere.
    """

    paths: dict[str, Path]
    since: datetime | None = None
    report_path: Path | None = None

    @property
    def model_directories(self) -> dict[str, Path]:
        return {name: path for name, path in self.paths.items() if not path.is_file()}

    @property
    def external_files(self) -> dict[str, Path]:
        return {name: path for name, path in self.paths.items() if path.is_file()}


def resolve_comparison_inputs(
    references: list[str], settings: Settings, reads_log: bool
) -> tuple[ComparisonInputs, Settings]:
    """Return the models, and the settings for their log and test cases.

    Args:
        references: For each model, a version, alias, URI or directory, or an external model's file.
        settings: The user's settings, which override the first version's. If there is an external model,
            `since` gives the end of its training data and does not restrict the log.
        reads_log: Whether the models are evaluated on a log, and not on a version's snapshot.

    Raises:
        DataError: There are only external models, and no log.
    """
    inputs = ComparisonInputs(
        {_get_display_name(reference): _resolve_path(reference, settings) for reference in references}
    )
    if inputs.model_directories:
        first_directory = next(iter(inputs.model_directories.values()))
        settings = _inherit_evaluation_settings(first_directory, settings, reads_log)
    elif not reads_log:
        raise DataError("External models have no test cases of their own. Give a --log to evaluate them on.")
    if not inputs.external_files:
        return inputs, settings
    since = settings.apply_timezone(settings.since) if settings.since else None
    return replace(inputs, since=since), settings.with_changes(since=None)


def _get_display_name(reference: str) -> str:
    if reference.isdecimal():
        return f"v{reference}"
    # These names belong to other rows of the evaluation table.
    is_reserved = reference in ("model", "vectors", IDS_ONLY_NAME, *BASELINES)
    return f"./{reference}" if is_reserved else reference


def _resolve_path(reference: str, settings: Settings) -> Path:
    path = Path(reference)
    if path.suffix and path.is_file():
        return path
    return loading.resolve_model_directory(reference, settings)


def _inherit_evaluation_settings(model_directory: Path, settings: Settings, reads_log: bool) -> Settings:
    """Return settings that read a log and select cases as the model's run did, unless the user set others."""
    recorded = read_manifest(model_directory).settings
    names = set(LOG_FORMAT_SETTINGS & drop_default_values(recorded).keys())
    if settings.task in (None, recorded.get("task")):
        names.update(CASE_SETTINGS)
    if reads_log:
        return inherit_settings(settings, recorded, names)
    return inherit_settings(settings, recorded, names.difference(SQL_SETTINGS)).with_changes(query=None)
