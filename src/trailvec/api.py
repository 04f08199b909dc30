"""The public functions. Imports are lazy, so that each function loads only the libraries that it needs."""

from typing import Any

from trailvec.errors import SettingsError
lazy from trailvec.data.session_input import HistoriesInput, SessionsInput
lazy from trailvec.experiments.user_data import UserDataStore
lazy from trailvec.flows.api import run_refresh, run_training
lazy from trailvec.model import Model
lazy from trailvec.pipeline import user_histories
lazy from trailvec.pipeline.fitting import fit_model
lazy from trailvec.pipeline.result import TrainResult
lazy from trailvec.registry.loading import load
lazy from trailvec.settings import REFRESH_SETTINGS, Settings, parse_settings
lazy from trailvec.state import StateStore
lazy from trailvec.state.importing import ImportResult

__all__ = ["fit", "import_histories", "load", "open_state", "refresh", "train", "update"]


def fit(sessions: SessionsInput | HistoriesInput | Any, **settings: Any) -> Model:
    """Return a model that is trained and evaluated on data in memory, and then refit on all of it.

    No server is started and nothing is stored.

    Args:
        sessions: A pandas, polars or Arrow table of events, which is read as a log is. Its ledger is
            `model.record["ledger"]`. Or else a list for each session, oldest first. An event is an id, or a
            mapping with `item` and optionally `event` and `time`. A set is treated as a basket. For
            task="personal", a list of such sessions for each user, oldest first.
        **settings: Any setting, such as task="next". Those that concern reading a log, such as item="sku",
            need a table.
    """
    return fit_model(sessions, parse_settings(settings))


def train(log: Any = None, **settings: Any) -> TrainResult:
    """Train and evaluate a model on a log, register it as a version, and return the run's result.

    A version that the gate rejects raises no error: see the result's `promoted` and `reasons`.

    Args:
        log: A file, directory, glob or URL, a list of those, or a pandas, polars or Arrow table. It may be
            omitted if `query` names its own source.
        **settings: Any setting, such as task="next" or cutoff="2026-01-01". trailvec.toml is not read.
            With promote=False the version only gets the alias challenger. Stored rules and the catalogue
            default to the champion's.
    """
    return run_training(log, parse_settings(settings))


def update(log: Any = None, **settings: Any) -> TrainResult:
    """Train the champion further on a log, register it as a version, and return the run's result.

    For the days that the log covers, the version has the sessions that `train` would read. The champion's
    snapshot supplies the other days.

    Args:
        log: As for `train`: the complete log, or only its new part.
        **settings: Any setting. Those for reading, training and lists default to the champion's.

    Raises:
        UpToDateError: The log has no event that the champion lacks.
    """
    return run_training(log, parse_settings(settings), "update")


def refresh(**settings: Any) -> TrainResult:
    """Register the champion again with another catalogue or other rules, and return the run's result.

    Nothing is trained.

    Args:
        **settings: catalog, denied, active_within, min_events or another retrieval setting, and any that
            concern a run, such as name. An omitted setting keeps its value. "" removes catalog or denied.
    """
    unsupported_names = sorted(settings.keys() & (Settings.model_fields.keys() - REFRESH_SETTINGS))
    if unsupported_names:
        raise SettingsError(
            f"refresh trains nothing, so it cannot change {unsupported_names[0]}. Use trailvec.train."
        )
    return run_refresh(parse_settings(settings))


def import_histories(log: Any = None, **settings: Any) -> ImportResult:
    """Write the histories of a log's users to the state store, and return the counts.

    Live events stay, and erased users stay erased.

    Args:
        log: As for `train`.
        **settings: Those of `open_state`, and those for reading a log, which default to the champion's.
    """
    return user_histories.import_histories(log, parse_settings(settings))


def open_state(**settings: Any) -> StateStore:
    """Return the state store, which holds users' histories and the unavailable items.

    Args:
        **settings: `state_url` or else `store` locates it. `history_max_events` and `history_max_age` bound
            each history, and `impressions` locates what `erase_user` also deletes. trailvec.toml is not read.
    """
    return UserDataStore(parse_settings(settings))
