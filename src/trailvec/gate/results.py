"""The typed records that the gate's checks return. `messages` renders them as text."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal

from trailvec.gate import thresholds

type ListVariant = Literal["deployed", "new_items", "vectors", "similar", "substitute", "complement"]
"""Deployed recommendations, those without the query's items, those by the vectors only, similar items, or
a relation."""
type Exposure = Literal["neither", "candidate", "both"]
"""Which of two compared models has trained on the cases."""


class FailureCode(Enum):
    """Why a candidate, or one day of its log, is rejected."""

    # One day
    NO_EVENTS = auto()
    OUTAGE = auto()
    ALL_ROWS_LOST = auto()
    ROWS_LOST = auto()
    LOW_VOLUME = auto()
    REPLACED_IDS = auto()
    MISSING_EVENT_TYPE = auto()
    DOMINANT_ITEM = auto()
    # One day or the whole log
    TOO_FEW_EVENTS = auto()
    FOREIGN_IDS = auto()
    ALTERED_IDS = auto()
    DUPLICATES = auto()
    EVENT_MIX = auto()
    SESSION_LENGTH = auto()
    ITEM_COHERENCE = auto()
    REPEAT_COHERENCE = auto()
    # The whole log
    EARLIER_END = auto()
    ORDER_LOST = auto()
    CROSS_COHERENCE = auto()
    RECORDED_HIT_RATE = auto()
    # The model
    COLLAPSED_VECTORS = auto()
    DIVERGED_LOSS = auto()
    NOT_EVALUATED = auto()
    RANKING_LOSS = auto()
    SAME_EVENTS_LOSS = auto()
    # The lists
    RARE_ITEMS = auto()
    INACTIVE_ITEMS = auto()
    LOW_REACH = auto()
    EMPTY_SLOTS = auto()
    FEW_DISTINCT_ITEMS = auto()
    ATTRIBUTE_LOST = auto()
    EXPOSURE_SURGE = auto()
    REQUIRED_PAIR = auto()
    FORBIDDEN_PAIR = auto()
    MORE_PAIR_RULES = auto()


class SkipCode(Enum):
    """Why a check could not run."""

    NO_CHAMPION = auto()
    INCOMPARABLE_DAYS = auto()
    CHANGED_SETTING = auto()
    NO_SNAPSHOT_FOR_SESSIONS = auto()
    TOO_FEW_PAIRS = auto()
    NO_SNAPSHOT_FOR_RANKING = auto()
    TOO_FEW_CASES = auto()
    NO_RANKER = auto()
    TOO_FEW_LISTS = auto()


class NoteCode(Enum):
    """A finding that is reported and rejects nothing."""

    EARLIER_CUTOFF = auto()
    EXCLUDED_DAYS = auto()
    NO_NEW_EVENTS = auto()
    NO_CATALOG = auto()
    EXPLAINED_SURGE = auto()
    UNKNOWN_FORBIDDEN_ITEMS = auto()


class MetricCode(Enum):
    """A measurement that is logged to MLflow. The value is its key."""

    COHERENCE_RATIO = "gate_coherence"
    CASE_COUNT = "gate_cases"
    DEPLOYED_DIFFERENCE = "gate_difference"
    NEW_ITEMS_DIFFERENCE = "gate_difference_new_items"
    VECTORS_DIFFERENCE = "gate_difference_vectors"
    SIMILAR_DIFFERENCE = "gate_difference_similar"
    SUBSTITUTE_DIFFERENCE = "gate_difference_substitute"
    COMPLEMENT_DIFFERENCE = "gate_difference_complement"


@dataclass(frozen=True)
class MetricComparison:
    """One metric of one list variant, for the candidate and a reference on the same cases.

    Attributes:
        list_variant: The lists that were scored.
        metric: The metric's key, HIT_RATE or NDCG.
        candidate_value: The candidate's weighted mean, from 0 to 1.
        reference_value: The reference's weighted mean, from 0 to 1.
        standard_error: The standard error of their paired difference.
        case_count: The number of cases.
        reference_name: The reference's display name.
        case_description: Describes the cases, after their count.
        exposure: Which model has trained on the cases.
    """

    list_variant: ListVariant
    metric: str
    candidate_value: float
    reference_value: float
    standard_error: float
    case_count: int
    reference_name: str
    case_description: str
    exposure: Exposure

    @property
    def is_final_model(self) -> bool:
        """Whether only the candidate has trained on the cases, so that a gain is no evidence."""
        return self.exposure == "candidate"

    @property
    def difference(self) -> float:
        """The candidate's value less the reference's."""
        return self.candidate_value - self.reference_value

    @property
    def relative_loss(self) -> float:
        """The fraction of the reference's value that the candidate loses. It is negative for a gain."""
        return 1 - self.candidate_value / self.reference_value if self.reference_value else 0

    @property
    def is_significant(self) -> bool:
        """Whether the difference, in either direction, exceeds Z_SCORE standard errors."""
        return abs(self.difference) > thresholds.Z_SCORE * self.standard_error

    def is_regression(self, tolerance: float) -> bool:
        """Return whether the loss is significant, noticeable and above the fraction `tolerance`."""
        max_loss = max(tolerance * self.reference_value, thresholds.MIN_ABSOLUTE_REGRESSION)
        return self.is_significant and -self.difference > max_loss


@dataclass(frozen=True)
class CheckResult:
    """One finding of a check. A field that does not apply to the code keeps its default.

    Attributes:
        code: What was found. Its class determines whether the finding rejects the candidate.
        observed: The measured value.
        threshold: The limit that `observed` was compared with, in the same unit.
        baseline: The corresponding value of the reference version or of the recent valid days.
        reference_name: The display name of the version that the candidate was compared with.
        subjects: The item ids, event type, attribute, setting or dates that the finding concerns.
        traffic_fraction: The fraction of traffic that an outage covers, or of users that demand an item.
        comparison: The comparison behind a finding on ranking.
    """

    code: FailureCode | SkipCode | NoteCode | MetricCode
    observed: float = 0
    threshold: float | None = None
    baseline: float | None = None
    reference_name: str = ""
    subjects: tuple[str, ...] = ()
    traffic_fraction: float | None = None
    comparison: MetricComparison | None = None
