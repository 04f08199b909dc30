"""Settings for a run: its store, resource limits, gate and delivery."""

import os
import re
from datetime import date, timedelta
from pathlib import Path
from typing import Any, Literal

from pydantic import ByteSize, Field, field_validator

from trailvec.settings.base import SettingsGroup
from trailvec.settings.log import Duration, NameList
from trailvec.utils.databases import is_database_url, split_table_fragment

EXPORT_SUFFIXES = (".parquet", ".csv", ".npy", ".txt", ".vec", ".bin")
DELIVERY_SETTINGS = (
    "notify",
    "notify_promotions",
    "publish",
    "publish_tables",
    "publish_k",
    "publish_for",
    "publish_min_score",
)
STATE_SETTINGS = ("state_url", "history_max_events", "history_max_age")
IMPRESSION_SETTINGS = ("impressions", "log_impressions", "impression_retention")
_EXPORT_NAME_PATTERN = (
    r"(neighbours|substitutes|complements)(\.parquet|\.csv)?"
    r"|(keys|queries|input|context)(\.(parquet|npy|txt|vec|bin))?"
)


def _expand_date_range(entry: Any) -> list[Any]:
    """Return every date of an inclusive range "FIRST..LAST", or any other entry as a list of itself."""
    if not isinstance(entry, str) or ".." not in entry:
        return [entry]
    first, last = map(date.fromisoformat, entry.split("..", 1))
    if not 0 <= (last - first).days <= 366:
        raise ValueError("a span runs forward, for up to a year")
    return [first + timedelta(days) for days in range((last - first).days + 1)]


class RunSettings(SettingsGroup):
    """Runs"""

    log: tuple[str, ...] = ()
    """The log to read when a command names none."""
    name: str = "items"
    """The registered model's name."""
    store: Path = Path(".trailvec")
    """The directory of runs, models and caches."""
    artifact_root: str | None = None
    """A directory or URL for the files of a shared MLflow database."""
    share_snapshots: bool = False
    """Upload each version's sessions to a shared MLflow server, so that other machines can use them."""
    memory_limit: ByteSize | None = Field(None, gt=0)
    """The memory that a run may use, such as 6GB. By default, 80% of the machine's."""
    cache_limit: ByteSize = ByteSize(10**10)
    """The disk space that cached stage outputs may use, such as 2GB."""
    write_pairs: bool = False
    """Log every training pair to MLflow, as pairs.parquet."""
    align: bool = True
    """Rotate each version's vectors onto the champion's, so that coordinates stay comparable."""
    warm_start: bool = False
    """Start the final fit from the champion's vectors."""
    retrain_every: Duration | None = None
    """Make scheduled runs train in full only once in this period, such as 7d, and otherwise update the
    champion."""
    promote: bool = True
    """Make a version that passes the gate the champion. If false, every version is registered under the alias
    challenger, and the champion and exports stay."""
    keep_versions: int | None = Field(None, ge=1)
    """After each scheduled run, train or update, prune to this many versions, and delete the others' reports.
    By default nothing is deleted."""
    gate_tolerance: float = Field(0.1, ge=0, le=1)
    """The fraction by which a version with new data may rank worse than the champion or the best recent
    version. On the same events, no significant loss is allowed."""
    holidays: tuple[date, ...] = ()
    """Dates, or spans such as 2025-12-24..2026-01-01, on which the gate accepts little or no traffic."""
    required_pairs: str | None = None
    """A file with the columns item and neighbour. The gate requires each neighbour in its item's top 10."""
    forbidden_pairs: str | None = None
    """A file with the columns item and neighbour. The gate requires that neither is in the other's top 20."""
    dask_scheduler: str | None = None
    """The address of a Dask scheduler, such as tcp://host:8786, whose workers run ingestion, tuning trials
    and backfills."""
    notify: str | None = None
    """A webhook URL that gets a message when a run fails, is rejected, finds a stale feed or cannot
    publish."""
    notify_promotions: bool = False
    """Also post promotions, rollbacks and held versions to the webhook."""
    publish: tuple[str, ...] = ()
    """Where the champion's exports are written after each promotion or rollback: directories, files, fsspec
    URLs or a database's URL#table."""
    publish_tables: NameList = Field(("neighbours", "keys"), min_length=1)
    """The tables that a published directory gets: neighbours, substitutes, complements, keys, queries, input
    or context. Add a suffix, as in neighbours.csv, for another format than Parquet."""
    publish_k: int = Field(10, ge=1, le=1000)
    """The number of neighbours that are published for each item."""
    publish_for: Literal["similar", "recommend"] = "similar"
    """The list type that is published: similar or recommend."""
    publish_min_score: float = Field(0.5, ge=0, le=1)
    """The lowest score of a published substitute or complement. 0 fills every list."""
    impressions: str | None = None
    """The directory or fsspec URL of the impression log, which holds user ids. By default, impressions/ in
    the store. An analysis also takes the files that a site logged itself."""
    log_impressions: bool = False
    """Log the lists that the server returns to users even while no experiment runs."""
    impression_retention: Duration = timedelta(days=90)
    """How long the server and prune keep the impression log's files."""
    state_url: str | None = None
    """A Redis or Valkey server for users' histories and stock, such as redis://host:6379/0. By default, a
    SQLite file in the store."""
    history_max_events: int = Field(1000, ge=1, le=10_000)
    """The number of newest events that a user's stored history retains."""
    history_max_age: Duration = timedelta(days=400)
    """How long a user's stored history retains an event."""
    import_histories: bool = False
    """After each scheduled run, import the log's histories into the state store."""

    @field_validator("log", "publish", mode="before")
    @classmethod
    def _parse_path_list(cls, value: Any) -> Any:
        paths = value if isinstance(value, list | tuple) else [value]
        return [os.fspath(path) if isinstance(path, os.PathLike) else path for path in paths]

    @field_validator("holidays", mode="before")
    @classmethod
    def _parse_holidays(cls, value: Any) -> Any:
        entries = value.replace(",", " ").split() if isinstance(value, str) else value
        if not isinstance(entries, list | tuple):
            return entries
        return [day for entry in entries for day in _expand_date_range(entry)]

    @field_validator("notify")
    @classmethod
    def _validate_webhook(cls, url: str | None) -> str | None:
        if url and not re.fullmatch(r"https?://[^\s/]\S*", url):
            raise ValueError("give a URL that starts with https:// or http://")
        return url or None

    @field_validator("state_url")
    @classmethod
    def _validate_state_url(cls, url: str | None) -> str | None:
        if url and not url.startswith(("redis://", "rediss://", "unix://")):
            raise ValueError("give a URL that starts with redis://, rediss:// or unix://, for Valkey too")
        return url or None

    @field_validator("publish")
    @classmethod
    def _validate_destinations(cls, destinations: tuple[str, ...]) -> tuple[str, ...]:
        if any(is_database_url(url) and not split_table_fragment(url)[1] for url in destinations):
            raise ValueError("end a database's URL with #table")
        return tuple(filter(None, destinations))

    @field_validator("publish_tables")
    @classmethod
    def _validate_export_names(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        if not all(re.fullmatch(_EXPORT_NAME_PATTERN, name) for name in names):
            raise ValueError("give names such as neighbours, substitutes.csv, keys or input.npy")
        return names

    @field_validator("name")
    @classmethod
    def _validate_model_name(cls, name: str) -> str:
        if not re.fullmatch(r"\w[\w.-]{0,63}", name):
            raise ValueError("use up to 64 letters, digits, dots, dashes and underscores")
        return name
