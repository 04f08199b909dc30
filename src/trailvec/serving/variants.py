"""Follow a model's running experiment in the registry, and hold its variants' models."""

import logging
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel

from trailvec.errors import ArtifactError, TrailvecError
from trailvec.experiments.definition import (
    Experiment,
    VariantName,
    find_running_experiment,
    parse_experiments,
)
from trailvec.model import Model
from trailvec.model.persistence import MANIFEST_FILE
from trailvec.registry import local_database, open_registry
from trailvec.registry.loading import resolve_model_directory, resolve_registered_reference
from trailvec.serving.reloading import RETRY_SECONDS, ModelLocator, ModelReloader
from trailvec.settings import Settings
from trailvec.utils.filesystem import write_atomically
from trailvec.utils.store import Store

_LAST_GOOD_FILE = "experiment.json"

_logger = logging.getLogger(__name__)


class LoadedExperiment(NamedTuple):
    """A running experiment, with each variant's verified and warmed-up model."""

    experiment: Experiment
    models: dict[VariantName, Model]


class _ResolvedExperiment(BaseModel):
    """An experiment with its variants' directories, so that a worker can restart without the registry."""

    experiment: Experiment
    directories: dict[VariantName, Path]


class ExperimentReloader:
    """Holds one model's running experiment. A server of a model directory takes part in none.

    Attributes:
        loaded: The experiment in use, or None. A request reads this attribute once.
        problem: Why the registry's present state is not in use, or None.
    """

    def __init__(self, locator: ModelLocator) -> None:
        self.loaded: LoadedExperiment | None = None
        self.problem: str | None = None
        self._locator = locator
        self._last_good_path = locator.shared_directory / _LAST_GOOD_FILE
        self._failed_experiment: Experiment | None = None
        self._retry_time = 0.0
        self._settings: Settings | None = None
        if not (Path(locator.reference).expanduser() / MANIFEST_FILE).exists():
            _, self._settings = resolve_registered_reference(locator.reference, locator.settings)
        with suppress(FileNotFoundError, TrailvecError):
            self._load_variants(_ResolvedExperiment.model_validate_json(self._last_good_path.read_bytes()))
        self.reload_if_changed()

    def reload_if_changed(self) -> None:
        """Switch to the experiment that runs now, if any. A failure is stored in `problem`, not raised."""
        if self._settings is None:
            return
        try:
            experiment = find_running_experiment(_read_model_tags(self._settings))
            if experiment and experiment == self._failed_experiment and time.monotonic() < self._retry_time:
                return
            if experiment != (self.loaded.experiment if self.loaded else None):
                self._replace_experiment(experiment, self._settings)
            problem = None
        except Exception as error:
            cause = str(error) if isinstance(error, TrailvecError) else repr(error)
            problem = f"Cannot follow the experiments. {cause}"
        if problem and problem != self.problem:
            _logger.warning("%s: %s", self._settings.name, problem)
        self.problem = problem

    def fetch_experiments(self) -> list[Experiment]:
        """Return all of the model's experiments, from the registry, or raise TrailvecError."""
        return parse_experiments(_read_model_tags(self._settings or self._locator.settings))

    def _replace_experiment(self, experiment: Experiment | None, settings: Settings) -> None:
        self.loaded = None
        if experiment is None:
            self._last_good_path.unlink(missing_ok=True)
            _logger.info("%s: The experiment has stopped.", settings.name)
            return
        self._failed_experiment, self._retry_time = experiment, time.monotonic() + RETRY_SECONDS
        directories = {name: _fetch_directory(experiment, name, settings) for name in experiment.variants}
        resolved = _ResolvedExperiment(experiment=experiment, directories=directories)
        self._load_variants(resolved)
        self._failed_experiment = None
        _logger.info("%s: Now serving the experiment %s.", settings.name, experiment.name)
        with write_atomically(self._last_good_path) as temporary_path:
            temporary_path.write_text(resolved.model_dump_json(), encoding="utf-8")

    def _load_variants(self, resolved: _ResolvedExperiment) -> None:
        """Load both variants before either is used. Variants of one version share its model."""
        models: dict[Path, Model] = {}
        for name, directory in resolved.directories.items():
            if directory not in models:
                shared_directory = self._locator.shared_directory / name
                locator = replace(self._locator, reference=str(directory), shared_directory=shared_directory)
                locator.record_last_good(directory)
                models[directory] = ModelReloader(locator).model
        variant_models = {name: models[directory] for name, directory in resolved.directories.items()}
        self.loaded = LoadedExperiment(resolved.experiment, variant_models)


def _read_model_tags(settings: Settings) -> dict[str, str]:
    """Return the registered model's tags. MLflow is imported only for a shared registry."""
    store = Store.from_settings(settings)
    if local_database.is_in_use(store):
        return local_database.read_model_tags(store, settings.name)
    with open_registry(settings) as registry:
        return registry.get_tags()


def _fetch_directory(experiment: Experiment, variant_name: VariantName, settings: Settings) -> Path:
    """Return the absolute local directory of a variant's model."""
    version = experiment.variants[variant_name].version
    if version:
        return resolve_model_directory(version, settings).resolve()
    with open_registry(settings) as registry:
        directory = registry.find_run_artifact(experiment.run_id, variant_name)
    if directory is None:
        raise ArtifactError(
            f"The {variant_name} of {experiment.name!r} was deleted with its run. Start a new experiment."
        )
    return directory.resolve()
