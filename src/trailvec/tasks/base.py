"""The base class of tasks: a task determines its pairs, learners, cases, baselines and default settings."""

from typing import Any, ClassVar, Literal

lazy from trailvec.data.cases import Cases, SamplingSpec, sample_sequence_cases
lazy from trailvec.data.corpus import Corpus
lazy from trailvec.data.queries import QueryType


class Task:
    """A recommendation task. Defining a subclass makes its `name` a value of the `task` setting.

    Attributes:
        by_name: An instance of every subclass defined so far.
        name: The value of the `task` setting.
        query_type: What `recommend` takes as a query. It determines the candidate sources and features.
        pair_type: How a session yields training pairs.
        objective: The loss that trains the model's two tables.
        extra_learners: The keys of the learners that run in addition to those for all tasks.
        baselines: The keys of the baselines that the model is compared with.
        max_training_cases: The maximum number of validation cases that the ranker is trained on.
        target_pairs_per_item: SGNS takes fewer epochs than the default if that would make the median item
            the centre of more pairs than this.
        min_epochs: The lower bound of that reduced number.
        metric: The metric that verdicts are based on, or None for the hit rate.
        defaults: The defaults of the settings that depend on the task.
    """

    by_name: ClassVar[dict[str, Task]] = {}

    name: str
    query_type: QueryType = "session"
    pair_type: Literal["window", "basket", "prefix"] = "window"
    objective: Literal["sgns", "softmax"] = "sgns"
    extra_learners: tuple[str, ...] = ("categories", "next_vectors")
    baselines: tuple[str, ...] = ("popularity", "recent_popularity", "covisitation")
    max_training_cases = 25_000
    target_pairs_per_item = 1000
    min_epochs = 4
    metric: str | None = None
    defaults = frozendict[str, Any](
        radius=10,
        negatives=5,
        noise_exponent=0.5,
        epochs=20,
        learning_rate=0.15,
        exclude_seen=False,
        refit="continue",
    )

    def __init_subclass__(cls) -> None:
        cls.by_name[cls.name] = cls()

    @property
    def is_ordered(self) -> bool:
        """Whether the order of the events within a session is meaningful."""
        return self.pair_type != "basket"

    def order_sessions(self, corpus: Corpus) -> Corpus:
        """Return `corpus` with its sessions in the order that represents time.

        Raises:
            DataError: The task cannot use these sessions.
        """
        return corpus

    def find_split_boundaries(self, corpus: Corpus) -> tuple[int, int] | None:
        """Return when the validation and test periods of `corpus` start, or None to split by event count."""
        return None

    def sample_cases(self, corpus: Corpus, spec: SamplingSpec) -> Cases:
        """Return the cases that the ranker is trained on or that a model is evaluated on.

        Args:
            corpus: The sessions.
            spec: The period, the number of cases and their purpose.
        """
        return sample_sequence_cases(corpus, spec)
