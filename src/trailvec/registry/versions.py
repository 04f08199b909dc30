"""One model's registry: its versions, aliases and tags, and the gate's stored decisions on days."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, date, datetime
from functools import partial
from pathlib import Path
from typing import Any

from mlflow.exceptions import MlflowException

from trailvec.data.day_decision import DayDecision
from trailvec.errors import ArtifactError, StoreError
from trailvec.registry import CHAMPION_ALIAS, local_database, snapshots
from trailvec.registry.connection import MISSING_RESOURCE_CODE, MlflowConnection, skip_mlflow_error
from trailvec.registry.runs import escape_markdown

PASSED_STATUS = "passed"
"""The gate tag of a version that may become the champion, until the alias has moved."""
BASE_RUN_TAG = "base_run"
"""An update's tag for the run of its chain's full training, whose held-out model the gate uses."""
REFERENCE_TAG = "rival"
"""The version tag that names the champion which the gate compared it with."""
ALIAS_TAG = "alias"
"""A run's tag for the aliases of its version, which marks the champion in MLflow's runs table."""
_FORMER_CHAMPIONS_TAG = "former_champions"
_PINNED_TAG = "pinned"
_DAY_TAG_PREFIX = "day."
_MAX_FORMER_CHAMPIONS = 100
_MAX_DESCRIPTION_LENGTH = 5000
"""Characters, which is the size of MLflow's column."""
_MAX_SENTENCE_LENGTH = _MAX_DESCRIPTION_LENGTH // 4
"""Characters of one recorded decision, so that a description holds several."""


@dataclass(frozen=True)
class RegisteredVersion:
    """A model version in the registry.

    Attributes:
        number: Its version number, from 1.
        run_id: The run that created it.
        source: The URI of its files.
        created: When it was registered, in UTC.
        tags: Its MLflow tags.
    """

    number: int
    run_id: str
    source: str
    created: datetime
    tags: dict[str, str]

    @classmethod
    def from_mlflow(cls, entity: Any) -> RegisteredVersion:
        """Return the record for entity, which is an MLflow ModelVersion."""
        created = parse_creation_time(entity.creation_timestamp)
        return cls(int(entity.version), entity.run_id, entity.source, created, dict(entity.tags))


def parse_creation_time(milliseconds: int) -> datetime:
    """Return MLflow's milliseconds since 1970 as a UTC time, in whole seconds."""
    return datetime.fromtimestamp(milliseconds // 1000, UTC)


def fetch_all_pages(search: Callable[..., Any]) -> list[Any]:
    """Return all results of search, an MLflow search method that accepts page_token."""
    page = search()
    results = list(page)
    while page.token:
        page = search(page_token=page.token)
        results += page
    return results


class ModelRegistry(MlflowConnection):
    """The versions of one registered model. A `number` argument is a version number."""

    def list_versions(self, *, include_all_models: bool = False) -> list[RegisteredVersion]:
        """Return this model's versions, or every model's if include_all_models, newest first."""
        condition = None if include_all_models else f"name = '{self.name}'"
        entities = fetch_all_pages(partial(self.client.search_model_versions, condition))
        return sorted(map(RegisteredVersion.from_mlflow, entities), key=lambda version: -version.number)

    def get_aliases(self) -> dict[str, int]:
        """Return the version number of each alias."""
        model = self.get_registered_model()
        return {alias: int(number) for alias, number in model.aliases.items()} if model else {}

    def resolve_version(self, reference: str) -> RegisteredVersion:
        """Return the version for reference, a number, an alias or "latest", or raise ArtifactError."""
        versions = {version.number: version for version in self.list_versions()}
        number = local_database.resolve_version_number(
            self.name, reference, versions, self.get_aliases(), self._list_model_names
        )
        return versions[number]

    def get_version(self, number: int | None) -> RegisteredVersion | None:
        """Return the version with this number, or None if there is none."""
        if number:
            with skip_mlflow_error(MISSING_RESOURCE_CODE):
                return RegisteredVersion.from_mlflow(self.client.get_model_version(self.name, str(number)))
        return None

    def get_champion(self) -> RegisteredVersion | None:
        """Return the version that has the champion alias, or None."""
        return self.get_version(self.get_aliases().get(CHAMPION_ALIAS))

    def get_storage_location(self, number: int) -> str:
        """Return the URI from which the version's files are downloaded."""
        return str(self.client.get_model_version_download_uri(self.name, str(number)))

    def fetch_model_directory(self, version: RegisteredVersion) -> Path:
        """Return a local directory with the version's files.

        Raises:
            StoreError: If the files cannot be read. It is no ArtifactError, because the version may be valid
                and in use on other machines.
        """
        directory = self.fetch_artifacts(self.get_storage_location(version.number))
        try:
            for path in filter(Path.is_file, list(directory.iterdir())):
                path.open("rb").close()
        except OSError as error:
            # Files that are missing from the store's own directory are reported when the model is opened.
            if not (self.is_local and isinstance(error, FileNotFoundError)):
                raise StoreError(
                    f"Cannot reach version {version.number} of {self.name!r} in {directory}: "
                    f"{error.strerror}. Get access to that directory, or `trailvec promote` a version that "
                    "can be read."
                ) from error
        return directory

    def fetch_snapshot_directory(self, run_id: str, digest: str) -> Path:
        """Return a local directory with the run's corpus, verified against digest."""
        return snapshots.verify_snapshot(snapshots.find_snapshot(self, run_id, digest), digest)

    def promote_version(self, number: int) -> None:
        """Make the version the champion, and record the one it replaces. Hold the store's registry lock."""
        outgoing_number = self._finalize_outgoing_champion()
        former_numbers = self.list_former_champions()
        # An interrupted promotion may already have recorded it.
        if outgoing_number not in (None, number, *former_numbers[-1:]):
            history = [*former_numbers, outgoing_number][-_MAX_FORMER_CHAMPIONS:]
            self.set_tag(_FORMER_CHAMPIONS_TAG, json.dumps(history))
        self.set_alias(CHAMPION_ALIAS, number)

    def roll_back(self, number: int) -> None:
        """Restore a former champion, and truncate the history before it. Hold the store's registry lock."""
        self._finalize_outgoing_champion()
        former_numbers = self.list_former_champions()
        self.set_alias(CHAMPION_ALIAS, number)
        last_position = len(former_numbers) - 1 - former_numbers[::-1].index(number)
        self.set_tag(_FORMER_CHAMPIONS_TAG, json.dumps(former_numbers[:last_position]))

    def set_alias(self, alias: str, number: int) -> None:
        """Move `alias` to the version, and update ALIAS_TAG on the runs that gain and lose it."""
        aliases = self.get_aliases()
        affected_numbers = {number, aliases.get(alias)}
        self.client.set_registered_model_alias(self.name, alias, str(number))
        aliases[alias] = number
        for version in filter(None, map(self.get_version, affected_numbers)):
            names = sorted(name for name in aliases if aliases[name] == version.number)
            if CHAMPION_ALIAS in names:
                names = [CHAMPION_ALIAS]
            # The run may have been deleted. The tag is only for display, so the alias moves regardless.
            with suppress(MlflowException):
                self.client.set_tag(version.run_id, ALIAS_TAG, ", ".join(names))

    def is_pinned(self) -> bool:
        """Return whether runs are barred from replacing the champion."""
        return self.get_tags().get(_PINNED_TAG) == "true"

    def set_pinned(self, is_pinned: bool) -> None:
        """Set the value that is_pinned returns."""
        self.set_tag(_PINNED_TAG, json.dumps(is_pinned))

    def set_version_tag(self, number: int, key: str, value: str) -> None:
        """Set the version's tag key to value."""
        self.client.set_model_version_tag(self.name, str(number), key, value)

    def record_decision(self, number: int, sentence: str) -> None:
        """Append sentence, dated, to the version's description, and store it in its tag `decision`."""
        self.append_description(number, sentence)
        self.set_version_tag(number, "decision", sentence[:_MAX_SENTENCE_LENGTH])

    def append_description(self, number: int, sentence: str) -> None:
        """Append sentence, dated, to the version's description, unless that already ends with it."""
        description = self.client.get_model_version(self.name, str(number)).description or ""
        sentence = sentence[:_MAX_SENTENCE_LENGTH]
        markdown = escape_markdown(sentence)[: 2 * _MAX_SENTENCE_LENGTH]
        if not description.endswith(markdown):
            paragraph = f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC: {markdown}"
            self.client.update_model_version(
                self.name, str(number), _append_paragraph(description, paragraph)
            )

    def list_former_champions(self) -> list[int]:
        """Return the numbers of the versions that were champion before the current one, oldest first."""
        return list(json.loads(self.get_tags().get(_FORMER_CHAMPIONS_TAG, "[]")))

    def get_previous_champion(self) -> RegisteredVersion:
        """Return the latest former champion that still exists, or raise ArtifactError."""
        champion_number = self.resolve_version(CHAMPION_ALIAS).number
        versions = {version.number: version for version in self.list_versions()}
        for number in reversed(self.list_former_champions()):
            if number in versions and number != champion_number:
                return versions[number]
        raise ArtifactError(
            f"No earlier champion of {self.name!r} is left. `trailvec promote VERSION` chooses any version."
        )

    def get_day_decisions(self) -> dict[date, DayDecision]:
        """Return the stored decision on each day that the gate has rejected, in date order."""
        days = {
            key.removeprefix(_DAY_TAG_PREFIX): text
            for key, text in self.get_tags().items()
            if key.startswith(_DAY_TAG_PREFIX)
        }
        return {date.fromisoformat(day): DayDecision.model_validate_json(days[day]) for day in sorted(days)}

    def set_day_decision(self, day: date, decision: DayDecision | None) -> None:
        """Store the decision on day, or delete it if decision is None."""
        if decision is None:
            self.client.delete_registered_model_tag(self.name, f"{_DAY_TAG_PREFIX}{day}")
        else:
            self.set_tag(f"{_DAY_TAG_PREFIX}{day}", json.dumps(decision.model_dump()))

    def get_tags(self) -> dict[str, str]:
        """Return the registered model's tags, which are empty before its first version."""
        model = self.get_registered_model()
        return dict(model.tags) if model else {}

    def set_tag(self, key: str, value: str) -> None:
        """Set the registered model's tag key to value."""
        self.client.set_registered_model_tag(self.name, key, value)

    def get_registered_model(self) -> Any:
        """Return MLflow's RegisteredModel, or None before the first version."""
        with skip_mlflow_error(MISSING_RESOURCE_CODE):
            return self.client.get_registered_model(self.name)
        return None

    def _finalize_outgoing_champion(self) -> int | None:
        """Return the champion's number, after tagging it as promoted if its run died before doing so."""
        champion = self.get_champion()
        if champion is None:
            return None
        if champion.tags.get("gate") == PASSED_STATUS:
            self.set_version_tag(champion.number, "gate", "promoted")
        return champion.number

    def _list_model_names(self) -> list[str]:
        return [model.name for model in self.client.search_registered_models()]


def _append_paragraph(description: str, paragraph: str) -> str:
    """Append paragraph within the length limit, dropping the oldest text after the first paragraph."""
    addition = f"\n\n{paragraph}"
    first_paragraph, _, history = description.partition("\n\n")
    available_length = _MAX_DESCRIPTION_LENGTH - len(addition) - len(first_paragraph) - len("\n\n")
    if len(history) > available_length:
        description = f"{first_paragraph}\n\n{history[len(history) - available_length :]}"
    return (description + addition)[-_MAX_DESCRIPTION_LENGTH:]
