"""Manual operations on a registry: promotion, rollback, pinning, accepting days and pruning."""

from collections.abc import Iterable
from contextlib import suppress
from datetime import date
from typing import NamedTuple

from trailvec.errors import ArtifactError, SettingsError
from trailvec.experiments.definition import find_running_experiment
from trailvec.model import Model
from trailvec.pipeline.cache import delete_cached_data
from trailvec.pipeline.decision_log import format_manual_decision
from trailvec.registry import CHAMPION_ALIAS, open_registry
from trailvec.registry.version_storage import delete_versions
from trailvec.registry.versions import BASE_RUN_TAG, REFERENCE_TAG, ModelRegistry, RegisteredVersion
from trailvec.settings import Settings

_INTEGER_TAGS = ("dim", "events", "items", REFERENCE_TAG, "warm_start", "updates")


class PruneResult(NamedTuple):
    """The outcome of prune_versions.

    Attributes:
        deleted: The numbers of the deleted versions.
        kept: The numbers of the remaining versions.
        undeleted_files: The URIs of deleted versions' directories that their storage would not remove, or
            that another store may use.
    """

    deleted: list[int]
    kept: list[int]
    undeleted_files: list[str]


class VersionSummary(NamedTuple):
    """A version with its aliases, and whether it is the pinned champion."""

    version: RegisteredVersion
    aliases: list[str]
    is_pinned: bool

    def to_json(self) -> dict[str, object]:
        """Return its entry in `trailvec versions --json`, which includes all of its tags."""
        version = self.version
        tags = {name: int(text) if name in _INTEGER_TAGS else text for name, text in version.tags.items()}
        return {
            "version": version.number,
            "aliases": self.aliases,
            "pinned": self.is_pinned,
            "created": str(version.created),
            "run_id": version.run_id,
            **tags,
        }


def summarize_versions(registry: ModelRegistry) -> list[VersionSummary]:
    """Return each version in registry, oldest first."""
    registry.resolve_version("latest")  # Raises if the model has no version.
    aliases = registry.get_aliases()
    pinned_number = aliases.get(CHAMPION_ALIAS) if registry.is_pinned() else None
    summaries = []
    for version in reversed(registry.list_versions()):
        version_aliases = [alias for alias, number in aliases.items() if number == version.number]
        summaries.append(VersionSummary(version, version_aliases, version.number == pinned_number))
    return summaries


def promote_version(registry: ModelRegistry, reference: str) -> tuple[RegisteredVersion, list[date]]:
    """Make the version that reference names the champion, whatever the gate decided.

    Returns:
        The version, and the days that it was rejected for, which are now accepted.
    """
    with registry.store.acquire_lock("registry"):
        version = registry.resolve_version(reference)
        _require_loadable(registry, version)
        outgoing = registry.get_champion()
        registry.promote_version(version.number)
        if outgoing is None or outgoing.number != version.number:
            action = f"Promoted by hand over version {outgoing.number}" if outgoing else "Promoted by hand"
            registry.record_decision(version.number, format_manual_decision(action, version, outgoing))
        days_tag = version.tags.get("rejected_days", "")
        rejected_days = [day for day in list_rejected_days(registry) if str(day) in days_tag]
        return version, accept_days(registry, rejected_days)


def roll_back_champion(registry: ModelRegistry) -> RegisteredVersion:
    """Restore and pin the registry's previous champion, and return it."""
    with registry.store.acquire_lock("registry"):
        version = registry.get_previous_champion()
        _require_loadable(registry, version)
        outgoing = registry.resolve_version(CHAMPION_ALIAS)
        # Pinning comes first, so that no run can undo even an interrupted rollback.
        registry.set_pinned(True)
        registry.roll_back(version.number)
        action = f"Restored and pinned by a rollback from version {outgoing.number}"
        registry.record_decision(version.number, format_manual_decision(action, version, outgoing))
        action = f"Rolled back to version {version.number}"
        registry.record_decision(outgoing.number, format_manual_decision(action, outgoing, version))
    return version


def list_newly_denied_ids(
    registry: ModelRegistry, older: RegisteredVersion, newer: RegisteredVersion
) -> list[str]:
    """Return the sorted ids that `newer` denies and `older` does not, or none if either is corrupt."""
    try:
        older_ids, newer_ids = (
            set(Model.open(registry.fetch_model_directory(version)).rules.denied)
            for version in (older, newer)
        )
    except ArtifactError:
        return []
    return sorted(newer_ids - older_ids)


def set_champion_pinned(registry: ModelRegistry, is_pinned: bool) -> RegisteredVersion:
    """Pin or unpin the champion, and return it. While it is pinned, runs register but do not promote."""
    with registry.store.acquire_lock("registry"):
        champion = registry.resolve_version(CHAMPION_ALIAS)
        if registry.is_pinned() != is_pinned:
            registry.set_pinned(is_pinned)
            # The record compares the champion with the newest version, or else with its own predecessor.
            reference: RegisteredVersion | None = registry.resolve_version("latest")
            if reference == champion:
                reference = registry.get_version(int(champion.tags.get(REFERENCE_TAG, 0)))
            action = "Pinned" if is_pinned else "Unpinned"
            registry.record_decision(champion.number, format_manual_decision(action, champion, reference))
    return champion


def list_rejected_days(registry: ModelRegistry) -> dict[date, str]:
    """Return the reason for each day that the gate rejected and that has not been accepted since."""
    return {
        day: decision.reason
        for day, decision in registry.get_day_decisions().items()
        if not decision.accepted
    }


def accept_days(registry: ModelRegistry, days: Iterable[date]) -> list[date]:
    """Let later runs use these rejected days, and return them. Any other day raises SettingsError."""
    decisions = registry.get_day_decisions()
    days = list(days)
    if unknown_days := [day for day in days if day not in decisions]:
        raise SettingsError(
            f"{unknown_days[0]} is not a rejected day. `trailvec versions` lists those that are."
        )
    for day in days:
        registry.set_day_decision(day, decisions[day].model_copy(update={"accepted": True}))
    return days


def prune_versions(
    registry: ModelRegistry, keep: int, dry_run: bool, *, purge: bool = False, delete_reports: bool = False
) -> PruneResult:
    """Delete old versions with their files and snapshots, and return what was deleted and kept.

    Args:
        registry: The model's registry.
        keep: The number of newest versions to keep, besides those that are in use.
        dry_run: Whether to delete nothing.
        purge: Whether to keep only the champion, and delete the store's caches and bad rows too.
        delete_reports: Whether the deleted versions' runs lose their report.html.
    """
    with registry.store.acquire_model_lock(registry.name), registry.store.acquire_lock("registry"):
        registry.resolve_version("latest")
        versions = registry.list_versions()
        experiment = find_running_experiment(registry.get_tags())
        if purge and experiment:
            raise SettingsError(
                f"The experiment {experiment.name!r} is running, and --purge would delete its variants. End "
                "it with `trailvec experiment stop` first."
            )
        if purge:
            retained = {registry.resolve_version(CHAMPION_ALIAS).number}
        else:
            retained = _select_retained(registry, versions, keep)
            retained.update(experiment.list_version_numbers() if experiment else [])
        expired = [version for version in versions if version.number not in retained]
        undeleted = []
        if not dry_run:
            registry.store.enforce_private_permissions()
            _tag_base_runs(registry, versions, retained)
            undeleted = delete_versions(registry, expired, delete_reports=delete_reports)
            if purge:
                delete_cached_data(registry.store)
    kept = [version.number for version in versions if version.number in retained]
    return PruneResult([version.number for version in expired], kept, undeleted)


def apply_retention(settings: Settings) -> None:
    """Prune the model to `settings.keep_versions`, if that is set and the run could promote."""
    if settings.keep_versions and settings.promote:
        with open_registry(settings) as registry:
            prune_versions(registry, settings.keep_versions, dry_run=False, delete_reports=True)


def _select_retained(registry: ModelRegistry, versions: list[RegisteredVersion], keep: int) -> set[int]:
    """Return the newest `keep` versions, the aliased ones, the rollback target, and the parent of each."""
    aliases = registry.get_aliases()
    retained = {*aliases.values(), *(version.number for version in versions[:keep])}
    if CHAMPION_ALIAS in aliases:
        with suppress(ArtifactError):
            retained.add(registry.get_previous_champion().number)
    # Reproducing an update or a warm start needs its parent's stored vectors, but not the parent's parent.
    return retained | {
        int(version.tags.get("warm_start", 0)) for version in versions if version.number in retained
    }


def _tag_base_runs(registry: ModelRegistry, versions: list[RegisteredVersion], retained: set[int]) -> None:
    """Record on each retained update the run that began its chain, before the links to it are deleted."""
    base_runs: dict[int, str | None] = {}
    for version in reversed(versions):
        if "updates" not in version.tags:
            base_runs[version.number] = version.run_id
            continue
        base_run = version.tags.get(BASE_RUN_TAG) or base_runs.get(int(version.tags["warm_start"]))
        base_runs[version.number] = base_run
        if base_run and version.number in retained and BASE_RUN_TAG not in version.tags:
            registry.set_version_tag(version.number, BASE_RUN_TAG, base_run)


def _require_loadable(registry: ModelRegistry, version: RegisteredVersion) -> None:
    """Raise ArtifactError if the version's files are corrupt or of a newer format."""
    Model.open(registry.fetch_model_directory(version))
