"""The in-memory steps that produce a model: the refit, the incremental update, and `trailvec.fit`.

The cached stages, `update` and `reproduce` call the same `refit_model` and `update_model`.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from trailvec.data.corpus import Corpus
from trailvec.data.ordering import order_for_evaluation, order_for_training
from trailvec.errors import TrainingError
from trailvec.evaluation import HoldoutResult, fit_holdout_model, plan_training_phases
from trailvec.model import Model
from trailvec.model.finalization import finalize_model
from trailvec.pipeline.catalog_inputs import (
    CatalogInputs,
    evaluate_with_catalog,
    read_catalog_inputs,
    validate_rule_settings,
)
from trailvec.pipeline.fit_input import open_fit_input, validate_input_settings
from trailvec.settings import Settings
from trailvec.training import PairPlan, train_model
from trailvec.training.schedule import TrainingPhase, cap_epochs
from trailvec.utils.compilation_progress import show_compilation_progress


@show_compilation_progress()
def fit_model(data: Any, settings: Settings) -> Model:
    """Return a final model that is evaluated on a holdout of the data, and refit on all of it.

    Args:
        data: Sessions or a table of events, as for `trailvec.fit`.
        settings: The user's settings.

    Raises:
        SettingsError: A setting applies only to a table of events, and `data` is sessions.
    """
    validate_input_settings(data, settings)
    catalog_inputs = read_catalog_inputs(settings)
    with open_fit_input(data, settings) as fit_input:
        settings = fit_input.settings
        validate_rule_settings(fit_input.corpus, settings)
        corpus = catalog_inputs.attach_to_corpus(fit_input.corpus, settings)
        model = refit_model(corpus, settings, _evaluate_holdout(corpus, settings, catalog_inputs))
        model = replace(model, metadata=fit_input.add_to_metadata(model.metadata))
        return finalize_model(model, settings, catalog_inputs.catalog, catalog_inputs.denied, corpus)


def refit_model(
    corpus: Corpus,
    settings: Settings,
    holdout: HoldoutResult,
    warm_start_model: Model | None = None,
    plan: PairPlan | None = None,
) -> Model:
    """Return a model that is trained on all sessions, with the rankers that validation selected.

    Args:
        corpus: All sessions.
        settings: The final settings.
        holdout: The holdout evaluation. In a refit of two phases, its model is the result of the first.
        warm_start_model: Initializes the vectors of a refit that has one phase.
        plan: The planned phases and pair count, against which the training is verified.

    Raises:
        TrainingError: The training streamed another number of pairs than `plan` has.
    """
    task, stopping_epoch = settings.resolved_task, holdout.report.stopped_after
    phases = plan.phases if plan else plan_training_phases(corpus, settings)
    *initial_phases, final_phase = cap_epochs(phases, stopping_epoch)
    if initial_phases:
        warm_start_model = holdout.model or train_model(
            order_for_evaluation(corpus, task, settings.seed), settings, phase=initial_phases[0]
        )
    model = train_model(
        order_for_training(corpus, task, settings.seed), settings, warm_start_model, final_phase
    )
    if plan:
        final_epoch_count = final_phase.derive_vector_settings(settings).epochs
        pair_count = model.metadata.pairs[-final_epoch_count]
        if pair_count != plan.first_epoch_pairs:
            raise TrainingError(
                f"Training streamed {pair_count:,} pairs, where its plan has {plan.first_epoch_pairs:,}."
            )
    notes = []
    if stopping_epoch:
        notes.append(
            f"The vectors stopped improving on validation after {stopping_epoch} epochs. "
            "early_stopping=false trains all epochs."
        )
    metadata = model.metadata.with_changes(evaluation=holdout.report, notes=notes)
    return replace(model, rankers=holdout.rankers, metadata=metadata)


def update_model(corpus: Corpus, settings: Settings, previous_model: Model, since: int) -> Model:
    """Return a model with incrementally trained vectors, recomputed statistics and unchanged rankers.

    Args:
        corpus: All sessions, old and new.
        settings: The final settings.
        previous_model: Supplies the initial vectors and the rankers.
        since: The start of the events that are new to `previous_model`, in microseconds since 1970 UTC.
    """
    new_event_count = float(np.sum(corpus.offsets[1:] - corpus.find_session_stops(since)))
    phase = TrainingPhase(since=since, new_fraction=new_event_count / len(corpus.tokens))
    ordered_corpus = order_for_training(corpus, settings.resolved_task, settings.seed)
    model = train_model(ordered_corpus, settings, previous_model, phase)
    return replace(model, rankers=previous_model.rankers)


def _evaluate_holdout(corpus: Corpus, settings: Settings, catalog_inputs: CatalogInputs) -> HoldoutResult:
    """Return the evaluation with the catalogue and rules, retaining only the arrays that the refit needs."""
    holdout = fit_holdout_model(corpus, settings)
    if holdout.model:
        evaluated_model = evaluate_with_catalog(catalog_inputs, holdout.model, corpus, settings)
        holdout = replace(holdout, rankers=evaluated_model.rankers, report=evaluated_model.metadata.report)
    continues_holdout_model = len(plan_training_phases(corpus, settings)) > 1
    return holdout.trim_for_refit(continues_holdout_model)
