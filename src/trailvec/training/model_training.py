"""Build a model from one period of the sessions: train its vectors and compute its statistics."""

from collections.abc import Callable

import numpy as np

from trailvec.data.corpus import Corpus
from trailvec.data.ragged import FloatArray, find_indices
from trailvec.model import Model
from trailvec.model.metadata import ModelMetadata, SamplingRecord
from trailvec.ranking.eligibility import EligibilityRules
from trailvec.settings import Settings
from trailvec.training.memory_estimate import check_training_memory
from trailvec.training.schedule import FULL_TRAINING, TrainingPhase
from trailvec.training.sequences import select_sequences
from trailvec.training.statistics import TrainingPeriod, run_learners
from trailvec.training.statistics.activity import compute_item_activity
from trailvec.training.statistics.products import link_product_ids
from trailvec.training.vector_training import WarmStart, train_vectors
from trailvec.utils.redaction import redact_settings


def train_model(
    corpus: Corpus,
    settings: Settings,
    start: Model | None = None,
    phase: TrainingPhase = FULL_TRAINING,
    should_stop: Callable[[Model], bool] | None = None,
) -> Model:
    """Return a model of the phase's events, with vectors and statistics but no ranker.

    Args:
        corpus: The sessions.
        settings: The run's settings.
        start: A model to warm-start from. The items that it knows start from its vectors.
        phase: Selects the events and the part of the epochs.
        should_stop: Called between rounds with a model of the current vectors. Returns whether to stop.

    Raises:
        MemoryLimitError: Training would exceed the memory limit.
        NoPairsError: The sessions give no training pair.
        TrainingError: Training diverged.
    """
    check_training_memory(corpus, settings)
    sequences = select_sequences(corpus, settings, phase.until, phase.since)
    warm_start = None
    if start is not None:
        previous_indices = find_indices(sequences.vocabulary["item"], start.vocabulary["item"])
        warm_start = WarmStart(previous_indices, start.input_vectors, start.context_vectors, phase)

    def should_stop_vectors(inputs: FloatArray, contexts: FloatArray) -> bool:
        return should_stop is not None and should_stop(Model(sequences.vocabulary, inputs, contexts))

    vector_settings = phase.derive_vector_settings(settings)
    vectors = train_vectors(sequences, vector_settings, warm_start, should_stop and should_stop_vectors)
    sequences = sequences.select_items(vectors.learned_indices)

    first_phase = start.metadata if start and phase.part == "rest" else ModelMetadata()
    sampling = vectors.sampling | {"epochs_before_refit": len(first_phase.loss)}
    metadata = ModelMetadata(
        settings=redact_settings(settings),
        noise_exponent=settings.noise_exponent,
        sampling=SamplingRecord.model_validate(sampling),
        loss=first_phase.loss + vectors.losses,
        pairs=first_phase.pairs + vectors.pair_counts,
    )
    period = TrainingPeriod(corpus, phase.until, sequences, settings, start, vectors.inputs, phase)
    activity = compute_item_activity(
        corpus, sequences.corpus_to_model_indices, period.item_count, phase.until
    )
    # Without validation there is no ranker to read the statistics.
    statistics = run_learners(period, settings.resolved_task.extra_learners) if settings.evaluate else {}
    return Model(
        sequences.vocabulary,
        vectors.inputs,
        vectors.contexts,
        arrays={**statistics, **activity, **link_product_ids(period)},
        rules=EligibilityRules(active_within="auto", min_events=None),
        metadata=metadata,
        exclude_seen=settings.exclude_seen,
        event_types=corpus.event_type_names,
    )


def build_count_model(corpus: Corpus, settings: Settings, until: int) -> Model:
    """Return a model with count statistics and placeholder vectors, which is all that baselines need.

    Args:
        corpus: The sessions.
        settings: The run's settings.
        until: Only events before this time are used.
    """
    sequences = select_sequences(corpus, settings, until)
    period = TrainingPeriod(corpus, until, sequences, settings)
    zero_vectors = np.zeros((period.item_count, 1), np.float32)
    task = settings.resolved_task
    # A baseline that needs an extra learner has that learner's key.
    arrays = run_learners(period, set(task.extra_learners) & set(task.baselines))
    return Model(sequences.vocabulary, zero_vectors, zero_vectors, arrays=arrays)
