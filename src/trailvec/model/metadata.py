"""Typed records of how a model was trained, evaluated and gated, as its manifest stores them."""

from typing import Any, Self, override

from pydantic import Field

from trailvec.data.event_types import is_interest_type
from trailvec.model.audit import ListAudit
from trailvec.model.manifest_record import ManifestRecord

type Metrics = dict[str, float]

STOPPED_AFTER_METRIC = "validation_stopped_after"
MAX_REPEAT_FRACTION = 0.5
"""If a larger fraction of the targets repeat an item of their query, a metric mostly measures how a list
orders the query's own items. Lists of new items are then evaluated separately."""


class MetricDifference(ManifestRecord):
    """One ranker's metric minus another's, on the same cases.

    Attributes:
        metric: The metric's name.
        difference: The mean difference per case.
        low: The lower bound of its 95% confidence interval.
        high: The upper bound.
    """

    metric: str
    difference: float
    low: float
    high: float


class EvaluationReport(ManifestRecord):
    """The metrics of several rankers on one set of cases. The first ranker is the one under evaluation.

    Attributes:
        evaluated: False if the evaluation was skipped.
        verdict: The conclusion, or the reason for skipping, for display.
        cases: The number of cases.
        rankers: Each ranker's metrics.
        differences: The first ranker's metric minus that of each other ranker.
        vector_differences: The same for its vectors alone, against each other model's vectors.
        metrics: All metrics, under their MLflow keys.
        slices: The number of cases in each slice.
        unseen_targets: The fraction of targets that training did not see.
        best_baseline: The name of the strongest baseline.
        similar: The evaluation of the neighbour lists, on their own cases.
        new_to_user: The evaluation of lists that exclude the query's items, on the targets that are not among
            them. It exists for histories, and for sessions if most targets repeat an item of their query.
        trending: The evaluation of recent best sellers, on all target events.
        rank: The evaluation of the order of supplied candidates.
        relations: The evaluation of substitutes and of complements, by relation.
        rare_items: The evaluation of the fallback for rare items, if it is in use and has enough cases.
        validation_start: The start of the validation period, in microseconds since 1970 UTC. In a log with
            no times, it is a session index.
        test_start: The start of the test period, in the same unit.
    """

    evaluated: bool
    verdict: str
    cases: int
    rankers: dict[str, Metrics]
    differences: dict[str, MetricDifference]
    vector_differences: dict[str, MetricDifference]
    metrics: Metrics
    slices: dict[str, int] = {}
    unseen_targets: float = 0
    best_baseline: str | None = None
    similar: EvaluationReport | None = None
    new_to_user: EvaluationReport | None = None
    trending: EvaluationReport | None = None
    rank: EvaluationReport | None = None
    relations: dict[str, EvaluationReport] = {}
    rare_items: EvaluationReport | None = None
    validation_start: int | None = None
    test_start: int | None = None

    @property
    def stopped_after(self) -> int | None:
        """The epoch count at which early stopping ended the vectors' training, or None."""
        return int(self.metrics.get(STOPPED_AFTER_METRIC, 0)) or None

    @property
    def repeat_fraction(self) -> float:
        """The fraction of the targets that their query already holds."""
        repeat_count = self.slices.get("repeat", 0)
        return repeat_count / max(repeat_count + self.slices.get("new", 0), 1)

    @property
    def leads_with_new_items(self) -> bool:
        """Whether conclusions rest on `new_to_user`, because repeats dominate this report's own metrics."""
        return self.new_to_user is not None and self.repeat_fraction > MAX_REPEAT_FRACTION

    @property
    def headline(self) -> EvaluationReport:
        """The report that conclusions rest on: `new_to_user` if it leads, and otherwise this one."""
        return self.new_to_user if self.new_to_user and self.leads_with_new_items else self

    @classmethod
    def from_skip_reason(cls, reason: str, cases: int = 0) -> EvaluationReport:
        """Return the report of a skipped evaluation.

        Args:
            reason: Why it was skipped, as a clause with no full stop.
            cases: The number of cases that were available.
        """
        return cls(
            evaluated=False,
            verdict=f"Not evaluated: {reason}.",
            cases=cases,
            rankers={},
            differences={},
            vector_differences={},
            metrics={},
        )


class UpdateRecord(ManifestRecord):
    """How a version was updated from its parent, the version that `warm_start` names.

    Attributes:
        since: The time from which events were new, in microseconds since 1970 UTC.
        retrained_until: The end of the events of the last full training, in the same unit.
        steps: The number of updates since that training, including this one.
        snapshot_days: The number of days for which the parent's snapshot supplied events.
    """

    since: int
    retrained_until: int
    steps: int
    snapshot_days: int | None = None


class SamplingRecord(ManifestRecord):
    """The effective sampling process of training. Softmax training and format 1 omit some fields.

    Attributes:
        distribution: The noise distribution, as a formula.
        negatives: The number of negative samples for each positive pair.
        collisions: The policy for a negative sample that equals the positive context.
        repeated_negatives: The policy for an item that is sampled twice for one pair.
        subsample: The subsampling threshold for frequent items.
        shared_rows: The number of side-information embeddings.
        objective: The loss function's name.
        pairs_per_draw: The largest number of pairs that shared one set of negative samples.
        pairs_per_centre: The number of one centre item's pairs that shared a set.
        first_epochs_unshared: The number of initial epochs in which each pair had its own set.
        blocks: The distinct numbers of blocks into which the items were partitioned.
        replicated_items: The number of frequent items that were replicated across blocks.
        epochs_before_refit: The number of epochs trained before the refit on all events.
    """

    distribution: str | None = None
    negatives: int = 0
    collisions: str | None = None
    repeated_negatives: str | None = None
    subsample: float | None = None
    shared_rows: int = 0
    objective: str | None = None
    pairs_per_draw: int | None = None
    pairs_per_centre: int | None = None
    first_epochs_unshared: int | None = None
    blocks: list[int] = []
    replicated_items: int = 0
    epochs_before_refit: int = 0


class CatalogCounts(ManifestRecord):
    """The catalogue's items that have no learned vector.

    Attributes:
        inferred: The number that got a vector from their content.
        without_usable_attributes: The number that share no content with a learned item, and stay unknown.
    """

    inferred: int = 0
    without_usable_attributes: int = 0


class AlignmentRecord(ManifestRecord):
    """How a version's vector space relates to that of the champion at the time of training.

    Attributes:
        to: The version number that the space was rotated onto, or None if it was not rotated.
        drift: The mean cosine distance between an item's input vectors in the two versions.
        neighbour_churn: The fraction of the champion's nearest neighbours that this version replaces.
    """

    to: int | None = None
    drift: float | None = None
    neighbour_churn: float | None = None


class GateRecord(ManifestRecord):
    """The gate's decision on a version, at the time of its registration.

    Attributes:
        status: The run's status, such as promoted or rejected. None if the model was never gated.
        reasons: Why the version was rejected, for display.
        notes: The gate's other findings, for display.
        rejected_days: The rejected days of the log, as ISO 8601 dates.
    """

    status: str | None = None
    reasons: list[str] = []
    notes: list[str] = []
    rejected_days: list[str] = []


class ModelMetadata(ManifestRecord):
    """How a model was made. `fit` sets the fields up to `catalog`, and the flows add the rest.

    Attributes:
        settings: The run's settings as JSON values, with credentials redacted. They are not a `Settings`,
            because other releases record other names.
        noise_exponent: The exponent of the noise distribution.
        sampling: The effective sampling process.
        loss: The mean loss of each epoch.
        pairs: The number of training pairs in each epoch.
        evaluation: The evaluation on held-out cases.
        trained_until: For a holdout model, the exclusive end of its training events, in the unit of
            `EvaluationReport.test_start`.
        notes: The run's automatic choices, such as the task, with their reasons.
        catalog: The counts of catalogue items without a learned vector.
        model_version: The version number in the registry.
        run_id: The MLflow run id.
        digest: The value of `Model.digest`.
        data_digest: The digest of the training corpus.
        snapshot: The digest under which the corpus is stored.
        log: The log's locations, if queries read users' histories from it.
        ledger: The ingestion report as JSON values. Its type, `IngestionReport`, is in a higher layer.
        code: The fingerprint of the code that trained the model.
        cpu: The name of the processor that trained it.
        warm_start: The version number whose vectors initialized training.
        refreshed_from: The version number that this one is a refresh of.
        trained_format: For a refreshed version, the format version of the one that was trained.
        update: How the version was updated, if it was.
        alignment: How its vector space relates to the previous champion's.
        gate: The gate's decision.
        audit: The gate's measurements of its lists.
    """

    settings: dict[str, Any] = {}
    noise_exponent: float | None = None
    sampling: SamplingRecord = Field(default_factory=SamplingRecord)
    loss: list[float] = []
    pairs: list[int] = []
    evaluation: EvaluationReport | None = None
    trained_until: int | None = None
    notes: list[str] = []
    catalog: CatalogCounts = Field(default_factory=CatalogCounts)
    model_version: int | None = None
    run_id: str | None = None
    digest: str | None = None
    data_digest: str | None = None
    snapshot: str | None = None
    log: list[str] = []
    ledger: dict[str, Any] = {}
    code: str | None = None
    cpu: str | None = None
    warm_start: int | None = None
    refreshed_from: int | None = None
    trained_format: int | None = None
    update: UpdateRecord | None = None
    alignment: AlignmentRecord = Field(default_factory=AlignmentRecord)
    gate: GateRecord = Field(default_factory=GateRecord)
    audit: ListAudit | None = None

    @override
    def with_changes(self, **changes: Any) -> Self:
        """Return a validated copy with other values.

        Args:
            **changes: New values by field name. A nested record may be supplied as a mapping.
        """
        assigned_values = {name: value for name, value in self if name in self.model_fields_set}
        return self.model_validate(assigned_values | changes)

    @property
    def task(self) -> str | None:
        """The name of the task that the model was trained for, if it is recorded."""
        return self.settings.get("task")

    @property
    def joins_id_variants(self) -> bool:
        """Whether the model was trained with join_twins, so that queries resolve variants of an id too."""
        return bool(self.settings.get("join_twins"))

    def is_interest_type(self, event_type: str) -> bool:
        """Return whether a query's event counts: its type shows interest, or was listed in event_types.

        Args:
            event_type: A result of `normalize_event_type`.
        """
        return is_interest_type(event_type) or event_type in (self.settings.get("event_types") or ())

    @property
    def report(self) -> EvaluationReport:
        """The evaluation, or the report of a skipped one if the model has none."""
        return self.evaluation or EvaluationReport.from_skip_reason("the model holds no evaluation")
