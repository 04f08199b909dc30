"""Settings for training and evaluation."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from trailvec.settings.base import SettingsGroup
from trailvec.tasks import DEFAULT_TASK, Task, get_tasks
from trailvec.utils.resources import get_cpu_count

ScoreName = Literal["input", "context", "input-context", "combined", "cross"]
CollisionPolicy = Literal["keep", "skip", "resample"]


def _declare_task_field(name: str, **bounds: Any) -> Any:
    """Return a field whose default is Task.defaults[name] of the selected task."""

    def get_default(validated_values: dict[str, Any]) -> Any:
        return get_tasks()[validated_values.get("task") or DEFAULT_TASK].defaults[name]

    return Field(default_factory=get_default, **bounds)


class TrainingSettings(SettingsGroup):
    """Training"""

    task: str | None = None
    """similar (items seen near each other), together (baskets), next (a session's next item) or personal (a
    user's next session). By default, together for baskets, otherwise similar."""
    exclude_seen: bool = _declare_task_field("exclude_seen")
    """Exclude a query's own items when fitting the ranker, evaluating and gating, and by default from
    recommendations."""
    target: tuple[str, ...] = ()
    """The event types that recommendations should predict, such as purchase. By default, all."""
    dim: int = Field(128, ge=1, le=2048)
    """The number of dimensions of each vector."""
    radius: int = _declare_task_field("radius", ge=1, le=1000)
    """The context window, in events on each side. For next, the number of earlier events that predict an
    event."""
    shrink_window: bool = True
    """Sample each window's radius between 1 and radius, so that near events count more (similar only)."""
    forward_only: bool = False
    """Use only later events as an event's contexts (similar only)."""
    negatives: int = _declare_task_field("negatives", ge=1, le=8192)
    """The number of negative samples for each pair."""
    shared_negatives: bool = True
    """Share each set of negative samples between 8 to 64 pairs, which is faster. The task next always
    does."""
    noise_exponent: float = _declare_task_field("noise_exponent")
    """Negatives are sampled in proportion to an item's event count raised to this power, which may be
    negative."""
    collisions: CollisionPolicy = "skip"
    """What to do with a negative sample that equals the observed item: keep, skip or resample."""
    repeated_negatives: CollisionPolicy = "keep"
    """What to do with a negative sample that is drawn twice: keep, skip or resample."""
    subsample: float = Field(0.0, ge=0, lt=1)
    """In each epoch, downsample the items that have more than this fraction of all events. 0 turns this
    off."""
    event_weights: dict[str, Annotated[float, Field(gt=0, le=100)]] = Field(default_factory=dict)
    """The weight of each event type as a context, such as purchase=3,cart=2."""
    conversion: str | None = None
    """An event type, such as purchase, whose item is a context for every event of its session."""
    epochs: int = _declare_task_field("epochs", ge=1, le=100_000)
    """The number of passes over the sessions. By default SGNS takes fewer, down to 4 (6 for baskets), if
    items have many pairs."""
    early_stopping: bool | None = None
    """Stop training once doubling the epochs gains under 1% on validation. By default, this is on for SGNS
    from 5M events unless epochs is set."""
    refit: Literal["continue", "update", "restart"] = _declare_task_field("refit")
    """How the final model is fitted to all events: continue from the evaluated model, update it with the
    newest events (the default from 5M events), or restart. From 50,000 events on, the evaluated model has 60%
    of the epochs."""
    learning_rate: float = _declare_task_field("learning_rate", gt=0)
    """The initial learning rate. It decays to zero during training."""
    temperature: float = Field(0.075, ge=0.01, le=10)
    """The softmax temperature, by which cosines are divided (next only)."""
    recency: float = Field(8.0, ge=1, le=1000)
    """The weight of the newest sessions relative to the oldest, in next-item vectors and co-visitation
    counts."""
    decay: float = Field(0.75, gt=0, lt=1)
    """The factor on an item's weight for each step back in a session. Validation refines it."""
    score: ScoreName | None = None
    """The vectors' score: input, context, input-context, combined or cross. By default, validation
    chooses."""
    seed: int = Field(0, ge=0, lt=2**63)
    """The random seed. The same data, settings and seed give the same model."""
    threads: int | None = Field(None, ge=1, le=1024)
    """The number of threads, by default one for each core. It never changes the result."""

    @property
    def thread_count(self) -> int:
        """The number of threads to use: `threads`, or else one for each core."""
        return self.threads or get_cpu_count()

    @property
    def resolved_task(self) -> Task:
        """The task that `task` names, or the default task while it is unset."""
        return get_tasks()[self.task or DEFAULT_TASK]

    @field_validator("task")
    @classmethod
    def _validate_task(cls, name: str | None) -> str | None:
        if name and name not in get_tasks():
            raise ValueError(f"choose one of {', '.join(get_tasks())}")
        return name or None

    @field_validator("target", mode="before")
    @classmethod
    def _parse_target(cls, value: Any) -> Any:
        if value is None:
            return []
        names = value.split(",") if isinstance(value, str) else value
        if isinstance(names, list | tuple | set):
            return sorted({str(name).strip().lower() for name in names} - {""})
        return value

    @field_validator("event_weights", mode="before")
    @classmethod
    def _parse_event_weights(cls, value: Any) -> Any:
        if isinstance(value, str):
            assignments = [part.rpartition("=") for part in value.split(",") if part.strip()]
            value = {name: weight for name, _, weight in assignments}
            if "" in value:
                raise ValueError("write it as purchase=3,cart=2")
        if isinstance(value, dict):
            return {str(name).strip().lower(): weight for name, weight in value.items()}
        return value

    @field_validator("conversion")
    @classmethod
    def _normalize_conversion(cls, name: str | None) -> str | None:
        return name and name.strip().lower()

    @model_validator(mode="after")
    def _validate_task_options(self) -> Self:
        task = self.resolved_task
        if task.objective == "softmax" and not self.shared_negatives:
            raise ValueError(
                f"The {task.name} task shares its negatives across a batch. Leave shared_negatives on"
            )
        if not task.is_ordered and self.forward_only:
            raise ValueError(f"Baskets have no order, so forward_only cannot be used with task {task.name}")
        return self


class EvaluationSettings(SettingsGroup):
    """Evaluation"""

    evaluate: bool = True
    """Evaluate on the newest events and fit the ranker, then refit on all events. If false, lists are ranked
    by the vectors alone."""
    holdout: float = Field(0.05, gt=0, le=0.3)
    """The fraction of events in the validation period, and again in the test period. A small log uses up to
    three times this."""
    max_cases: int = Field(10_000, ge=100)
    """The maximum number of cases that are scored in each period."""
