"""Inherit settings from the values that a model's manifest records.

A manifest holds only a short hash of `where` and `query`, because SQL may contain user ids. SQL that cannot
contain one is saved in the local store under that hash, so that later commands can inherit it too.
"""

import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from trailvec.errors import DataError
from trailvec.settings import Settings, parse_settings
from trailvec.settings.log import LogSettings, SessionSettings
from trailvec.utils.filesystem import write_atomically
from trailvec.utils.redaction import REDACTED_SQL_PREFIX, SQL_SETTINGS, redact_sql
from trailvec.utils.store import Store

INGESTION_SETTINGS = frozenset([*LogSettings.model_fields, *SessionSettings.model_fields])
"""The settings that determine the corpus of a log."""
TIME_WINDOW_SETTINGS = frozenset(["since", "cutoff", "lookback"])
LOG_FORMAT_SETTINGS = INGESTION_SETTINGS - TIME_WINDOW_SETTINGS - {"min_count"}
"""The ingestion settings that apply equally to any period of the same log."""

_POSSIBLE_USER_ID = re.compile(r"['$]|--|/\*|\d{2}")
"""Matches a SQL string, a comment, or a number that is long enough to be an id."""


def inherit_settings(
    settings: Settings, recorded: Mapping[str, Any], names: Collection[str], sql_flag_prefix: str = "--"
) -> Settings:
    """Return `settings` with the recorded value of each of `names` that the user did not set.

    Args:
        settings: The user's settings. An explicitly set value always takes precedence.
        recorded: A manifest's settings, as JSON values.
        names: The settings to inherit. A name that is absent from `recorded` is ignored.
        sql_flag_prefix: Precedes `where` or `query` in the flag that an error message suggests.

    Raises:
        DataError: An inherited `where` or `query` is not saved in the local store.
    """
    values = {
        name: value
        for name, value in recorded.items()
        if name in names and name not in settings.model_fields_set
    }
    for name in SQL_SETTINGS:
        if not values.get(name):
            continue
        values[name] = _find_local_sql(values[name], settings)
        if not values[name]:
            raise DataError(
                f"The model's `{name}` may hold user ids, so it was not recorded. "
                f"Give {sql_flag_prefix}{name}."
            )
    return settings.with_changes(**values)


def get_default_values() -> dict[str, Any]:
    """Return the default of every setting, as the JSON value that a manifest would record."""
    return parse_settings({}).model_dump(mode="json")


def drop_default_values(recorded: Mapping[str, Any]) -> dict[str, Any]:
    """Return the entries of `recorded`, a manifest's settings, that differ from the defaults.

    An inherited value counts as explicitly set, which a default should not.
    """
    defaults = get_default_values()
    return {name: value for name, value in recorded.items() if value != defaults.get(name)}


def save_local_sql(settings: Settings) -> None:
    """Save `settings.where` and `settings.query` in the store, unless they may contain a user id."""
    for name in SQL_SETTINGS:
        sql = getattr(settings, name)
        if sql and not _POSSIBLE_USER_ID.search(sql):
            with write_atomically(_get_sql_path(redact_sql(sql), settings)) as temporary_path:
                temporary_path.write_text(sql, encoding="utf-8")


def _find_local_sql(recorded_value: str, settings: Settings) -> str | None:
    """Return the SQL for a manifest's value of `where` or `query`, or None if it cannot be recovered."""
    if not re.fullmatch(rf"{REDACTED_SQL_PREFIX}\w+", recorded_value):
        # Format 1 records the SQL itself, with ? in place of each literal.
        return None if "?" in recorded_value else recorded_value
    path = _get_sql_path(recorded_value, settings)
    return path.read_text(encoding="utf-8") if path.exists() else None


def _get_sql_path(redacted_sql: str, settings: Settings) -> Path:
    return Store.from_settings(settings).root / "sql" / redacted_sql
