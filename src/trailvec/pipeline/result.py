"""The result of a run that registers a version."""

from dataclasses import dataclass, field
from typing import Any, TypedDict


class SampleNeighbour(TypedDict):
    """One entry of an item's neighbour list. `rank` starts at 1."""

    item: str
    rank: int
    neighbour: str
    score: float
    label: str | None
    neighbour_label: str | None


@dataclass(frozen=True)
class TrainResult:
    """The fields of `trailvec train --json`, as attributes or by key."""

    run_id: str
    """The MLflow run's id."""
    name: str
    """The registered model's name."""
    version: int
    model_dir: str
    model_uri: str
    tracking_uri: str
    digest: str
    """The SHA-256 of the vocabulary and both vector tables, before any alignment."""
    metrics: dict[str, float]
    promoted: bool
    """Whether this version is the champion."""
    status: str
    """promoted; rejected; superseded, by a champion that has newer data; held, by a pinned champion; or
    challenger, if the version passed the gate with promote=False."""
    decision: str
    """The sentence that is recorded on the version: its reference version, the metrics and the threshold."""
    champion: int | None
    """The champion's version after the run."""
    reasons: list[str]
    """Why the gate rejected the version."""
    notes: list[str]
    """The gate's other findings, such as a check that it had to skip."""
    rejected_days: list[str]
    """The ISO dates that this run's gate rejected."""
    verdict: str
    """How the model ranks against the baselines."""
    task: str
    choices: list[str]
    """What the run selected automatically, such as the task, and why."""
    reused: list[str]
    """The stages that came from the cache."""
    ledger: dict[str, Any] = field(repr=False)
    """The counts of the log's rows that were used and dropped."""
    summary: str = field(repr=False)
    """The ledger as text."""
    neighbours: list[SampleNeighbour] = field(repr=False)
    """The nearest neighbours of a sample of items, most frequent item first."""
    stale: str | None = None
    """A sentence, if the log ends well before the cutoff."""
    delivery_faults: list[str] = field(default_factory=list)
    """What `publish` or `notify` could not deliver. A failed delivery does not undo a promotion."""
    is_challenger: bool = False
    """Whether the run had promote=False, so that the version has the alias challenger whatever its status."""
    snapshot_days: int | None = None
    """For an update, the days that its log does not cover and the champion's snapshot supplied."""

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]
