"""Item vectors from behaviour logs. Names are imported on first use, so a query never loads the trainer."""

from trailvec.errors import (
    ArtifactError,
    DataError,
    SettingsError,
    StoreError,
    TrailvecError,
    TrainingError,
    UnknownItemError,
    UpToDateError,
)
lazy from trailvec.api import fit, import_histories, load, open_state, refresh, train, update
lazy from trailvec.model import Model

__all__ = [
    "ArtifactError",
    "DataError",
    "Model",
    "SettingsError",
    "StoreError",
    "TrailvecError",
    "TrainingError",
    "UnknownItemError",
    "UpToDateError",
    "fit",
    "import_histories",
    "load",
    "open_state",
    "refresh",
    "train",
    "update",
]
