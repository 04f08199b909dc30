"""A model's registry in the store's own database, which is read with SQL and written by MLflow's client.

A run reads versions, aliases and tags about 40 times. Through the client, that is a quarter of a small run.
"""

import json
from contextlib import closing
from typing import Any, override

from trailvec.registry import local_database
from trailvec.registry.versions import ModelRegistry, RegisteredVersion, parse_creation_time

_VERSIONS_SQL = """
    select
        version, run_id, source, creation_time,
        (
            select json_group_object(key, value) from model_version_tags as tags
            where (tags.name, tags.version) = (versions.name, versions.version)
        )
    from model_versions as versions
    where name = :name and version = coalesce(:number, version) and current_stage != 'Deleted_Internal'
    order by version desc
"""


class LocalModelRegistry(ModelRegistry):
    """A ModelRegistry for which `is_local` is true. Each method returns what the base class would."""

    @override
    def list_versions(self, *, include_all_models: bool = False) -> list[RegisteredVersion]:
        if include_all_models:
            return super().list_versions(include_all_models=True)
        return self._select_versions(number=None)

    @override
    def get_version(self, number: int | None) -> RegisteredVersion | None:
        return next(iter(self._select_versions(number)), None) if number else None

    @override
    def get_storage_location(self, number: int) -> str:
        locations = dict(self._fetch_rows(local_database.LOCATIONS_SQL, [self.name]))
        # The client raises its usual error for a version that has been deleted.
        return str(locations.get(number) or super().get_storage_location(number))

    @override
    def get_aliases(self) -> dict[str, int]:
        return dict(self._fetch_rows(local_database.ALIASES_SQL, [self.name]))

    @override
    def get_tags(self) -> dict[str, str]:
        return dict(self._fetch_rows(local_database.TAGS_SQL, [self.name]))

    def _select_versions(self, number: int | None) -> list[RegisteredVersion]:
        """Return the version `number`, or all versions if it is None, newest first."""
        rows = self._fetch_rows(_VERSIONS_SQL, {"name": self.name, "number": number})
        return [
            RegisteredVersion(version, run_id, source, parse_creation_time(milliseconds), json.loads(tags))
            for version, run_id, source, milliseconds, tags in rows
        ]

    def _fetch_rows(self, query: str, parameters: list[str] | dict[str, Any]) -> list[Any]:
        database_path = self.store.root / local_database.DATABASE_FILE
        with closing(local_database.connect_read_only(database_path)) as connection:
            return connection.execute(query, parameters).fetchall()
