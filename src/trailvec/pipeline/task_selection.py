"""Select the task, epoch count and refit mode that suit a corpus, and explain the selection in notes."""

from trailvec.data.corpus import Corpus
from trailvec.data.ordering import OrderStatistics, analyze_order
from trailvec.settings import Settings
from trailvec.tasks import DEFAULT_TASK, Task
from trailvec.tasks.together import TogetherTask
from trailvec.training.schedule import limit_epochs
lazy from trailvec.ingest import IngestionReport

AUTO_SELECTED_SETTINGS = ("task", "early_stopping", *Task.defaults)
"""The settings that `select_task` may change."""
LARGE_LOG_EVENTS = 5_000_000
"""From this many events on, the defaults are refit="update" and early stopping.

That refit loses about 1% of the hit rate, and at this size saves a fifth of a run. In a smaller log,
validating a round of epochs costs as much as training it.
"""
MIN_REPORTED_TIED_FRACTION = 0.25
"""The fraction of events with tied times above which a note says that their row order is not evaluated."""


def describe_basket_column(ingestion_report: IngestionReport) -> str | None:
    """Return a clause that names the basket column in `ingestion_report`, or None if the log has none."""
    if not ingestion_report.baskets:
        return None
    return f"the column {ingestion_report.columns['session']} names baskets"


def select_task(
    corpus: Corpus, settings: Settings, basket_evidence: str | None = None
) -> tuple[Settings, list[str]]:
    """Return the settings with a task and a training schedule for the corpus, and notes on the selection.

    Args:
        corpus: The sessions.
        settings: The user's settings. An explicitly set value is never changed.
        basket_evidence: A clause that gives any evidence, from outside the corpus, that sessions are baskets.
    """
    order = analyze_order(corpus)
    if order.is_simultaneous:
        basket_evidence = (
            f"{order.tied_share:.0%} of a session's events share their time, as a basket's lines do"
        )
    elif order.is_sorted_by_id and not basket_evidence:
        basket_evidence = "the order within sessions only follows the ids"

    notes = []
    if settings.task is None:
        task_name, reason = _choose_task(settings, basket_evidence)
        settings = settings.with_changes(task=task_name)
        notes.append(f"The task is {task_name}, since {reason}. Set task to choose another.")
    elif basket_evidence and settings.resolved_task.is_ordered:
        notes.append(
            f"Sessions look like baskets: {basket_evidence}. The task {TogetherTask.name} suits them."
        )
    # An explicit epoch count is always trained in full.
    if "epochs" not in settings.model_fields_set and settings.resolved_task.objective == "sgns":
        if len(corpus.tokens) >= LARGE_LOG_EVENTS:
            settings = _apply_large_log_defaults(settings)
        settings = _reduce_epochs(corpus, settings)
    if settings.resolved_task.is_ordered and (tie_note := _describe_ties(order)):
        notes.append(tie_note)
    return settings, notes


def _choose_task(settings: Settings, basket_evidence: str | None) -> tuple[str, str]:
    """Return a task's name, and a clause that gives the reason."""
    if not basket_evidence:
        return DEFAULT_TASK, "the events of a session are ordered"
    if settings.forward_only:
        return DEFAULT_TASK, "forward_only is set"
    return TogetherTask.name, basket_evidence


def _describe_ties(order: OrderStatistics) -> str | None:
    """Return a note on how an ordered task treats events with equal times, if there are enough of them."""
    if order.are_ties_sorted_by_id:
        return "Rows that time does not order are sorted by item id. That order is not learned."
    if order.is_simultaneous:
        return "The order of rows that share a time is not learned, and no verdict rests on it."
    if order.tied_share > MIN_REPORTED_TIED_FRACTION:
        return (
            f"{order.tied_share:.0%} of a session's events share their time, and no verdict rests on their "
            "row order. If the rows are in the true order, train with --time '' to evaluate on it."
        )
    return None


def _apply_large_log_defaults(settings: Settings) -> Settings:
    return settings.with_changes(
        refit=settings.refit if "refit" in settings.model_fields_set else "update",
        early_stopping=settings.early_stopping is not False,
    )


def _reduce_epochs(corpus: Corpus, settings: Settings) -> Settings:
    """Return the settings with fewer epochs if the median item has more pairs than the task's target."""
    counts = corpus.vocabulary["count"].to_numpy()
    epochs = limit_epochs(settings, counts, corpus.offsets, settings.resolved_task.target_pairs_per_item)
    return settings.with_changes(epochs=epochs) if epochs < settings.epochs else settings
