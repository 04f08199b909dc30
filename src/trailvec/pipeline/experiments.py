"""Start and stop experiments. They are tags of the registered model, so all its servers see them."""

import re
import secrets
import tempfile
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from trailvec.errors import SettingsError
from trailvec.experiments.definition import (
    EXPERIMENT_TAG_PREFIX,
    Experiment,
    Variant,
    VariantName,
    find_running_experiment,
    parse_experiments,
)
from trailvec.model import Model
from trailvec.model.persistence import read_manifest
from trailvec.registry import CHAMPION_ALIAS
from trailvec.registry.loading import load_snapshot, resolve_registered_reference
from trailvec.registry.runs import start_tracked_run
from trailvec.registry.versions import ModelRegistry
from trailvec.settings.inheritance import inherit_settings
lazy from trailvec.data.ordering import order_for_evaluation
lazy from trailvec.evaluation.external_models import load_external_model
lazy from trailvec.evaluation.splits import find_split_boundaries
lazy from trailvec.model.finalization import finalize_model
lazy from trailvec.pipeline.champion import find_champion
lazy from trailvec.pipeline.comparison_inputs import CASE_SETTINGS
lazy from trailvec.pipeline.inheritance import inherit_rules

TRENDING_REFERENCE = "trending"
_NAME_PATTERN = re.compile(r"\w[\w.-]{0,63}", re.ASCII)
_SALT_BYTES = 8


def start_experiment(
    registry: ModelRegistry, name: str, references: dict[VariantName, str], traffic: float
) -> Experiment:
    """Record a new running experiment, and return it.

    Args:
        registry: The model's registry.
        name: A name that none of the model's experiments has.
        references: For each variant, a version, an alias, "trending", or the file of an external model.
        traffic: The fraction of users who get the treatment, above 0 and below 1.

    Raises:
        SettingsError: The name is invalid or taken, or another experiment is running.
        ArtifactError: A version is missing or corrupt.
        DataError: A file is not a model.
    """
    if not _NAME_PATTERN.fullmatch(name):
        raise SettingsError(
            f"An experiment's name cannot be {name!r}: use up to 64 letters, digits, dots, dashes and "
            "underscores."
        )
    # The lock keeps `prune` from deleting a version before the experiment protects it.
    with registry.store.acquire_lock("registry"), tempfile.TemporaryDirectory() as directory:
        _validate_can_start(registry, name)
        variants = {
            variant_name: _resolve_variant(registry, reference, Path(directory, variant_name))
            for variant_name, reference in references.items()
        }
        tags = {"command": "experiment start", "experiment": name}
        with start_tracked_run(registry, f"experiment start {name}", tags) as run:
            labels = {str(variant_name): variant.label for variant_name, variant in variants.items()}
            run.log_params(labels | {"traffic": traffic})
            for variant_name, variant in variants.items():
                if variant.source == "file":
                    run.log_directory(Path(directory, variant_name), variant_name)
            experiment = Experiment(
                name=name,
                variants=variants,
                traffic=traffic,
                salt=secrets.token_hex(_SALT_BYTES),
                run_id=run.id,
                started=datetime.now(UTC),
            )
            _store_experiment(registry, experiment)
    return experiment


def stop_experiment(registry: ModelRegistry, name: str | None) -> Experiment:
    """Stop the running experiment and return it. Raise SettingsError if none runs or name differs."""
    with registry.store.acquire_lock("registry"):
        experiment = find_running_experiment(registry.get_tags())
        if experiment is None or name not in (None, experiment.name):
            subject = f"The experiment {name!r} is not" if name else "No experiment is"
            raise SettingsError(f"{subject} running. See `trailvec experiment status`.")
        experiment = experiment.model_copy(update={"stopped": datetime.now(UTC)})
        _store_experiment(registry, experiment)
    return experiment


def _store_experiment(registry: ModelRegistry, experiment: Experiment) -> None:
    registry.set_tag(EXPERIMENT_TAG_PREFIX + experiment.name, experiment.model_dump_json())


def _validate_can_start(registry: ModelRegistry, name: str) -> None:
    for experiment in parse_experiments(registry.get_tags()):
        if not experiment.stopped:
            raise SettingsError(
                f"The experiment {experiment.name!r} is running. Run `trailvec experiment stop` first."
            )
        if experiment.name == name:
            raise SettingsError(f"The experiment {name!r} has already run. Choose a new name.")


def _resolve_variant(registry: ModelRegistry, reference: str, output_directory: Path) -> Variant:
    """Return the variant that reference names now. An external model is saved in output_directory."""
    path = Path(reference).expanduser()
    if reference != TRENDING_REFERENCE and path.is_file():
        _build_external_model(registry, path).save(output_directory)
        return Variant(source="file", version=None, label=path.name)
    is_trending = reference == TRENDING_REFERENCE
    reference, settings = resolve_registered_reference(
        CHAMPION_ALIAS if is_trending else reference, registry.settings
    )
    if settings.name != registry.name:
        raise SettingsError(f"A variant must be a version of {registry.name!r}, not of {settings.name!r}.")
    version = registry.resolve_version(reference)
    Model.open(registry.fetch_model_directory(version))  # Raises if the server could not load it.
    if is_trending:
        return Variant(source="trending", version=version.number, label="trending items")
    return Variant(source="version", version=version.number, label=f"version {version.number}")


def _build_external_model(registry: ModelRegistry, path: Path) -> Model:
    """Return the model in a file, tuned on the champion's sessions and with its catalogue and rules."""
    corpus = load_snapshot(CHAMPION_ALIAS, registry.settings)
    champion = find_champion(registry)
    recorded = read_manifest(champion.require_directory()).settings
    settings = inherit_settings(registry.settings, recorded, CASE_SETTINGS)
    settings, inputs = inherit_rules(registry, champion, settings, frozenset())
    corpus = order_for_evaluation(corpus, settings.resolved_task, settings.seed)
    _, test_start = find_split_boundaries(corpus, settings)
    model = load_external_model(path, corpus, test_start, settings)
    metadata = model.metadata.with_changes(settings=recorded)  # Its task decides the type of its queries.
    model = replace(model, exclude_seen=settings.exclude_seen, metadata=metadata)
    return finalize_model(model, settings.with_changes(index="exact"), inputs.catalog, inputs.denied)
