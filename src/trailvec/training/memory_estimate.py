"""Estimate the memory that training needs, and check it before any is allocated."""

from trailvec.data.corpus import Corpus
from trailvec.errors import SettingsError
from trailvec.settings import Settings
from trailvec.training.kernels.simd import FLOAT_BYTES
from trailvec.training.kernels.tables import round_up
from trailvec.utils.resources import get_memory_limit

_OVERHEAD_BYTES_PER_ITEM = 400
_RANKING_BYTES_PER_ITEM = 450
"""A small auxiliary table, and the minimum number of co-visits that an item keeps."""
_BYTES_PER_ORDERED_EVENT = 24
_BYTES_PER_BASKET_EVENT = 40
_CONCURRENCY_HEADROOM = 3
"""The multiple of the training's estimate that each concurrent step must be able to use."""


class MemoryLimitError(SettingsError):
    """The tables and sessions do not fit within the memory limit."""


def estimate_training_memory(event_count: int, item_count: int, settings: Settings) -> int:
    """Return the bytes for the tables, the sessions and the statistics that rankers read.

    Args:
        event_count: Events in the corpus.
        item_count: Items in the corpus.
        settings: Supplies the task, `dim` and `evaluate`.
    """
    task = settings.resolved_task
    # The trained tables, and one more that is derived from them for scoring.
    table_count = 2 if task.objective == "softmax" else 3
    bytes_per_item = table_count * FLOAT_BYTES * round_up(settings.dim) + _OVERHEAD_BYTES_PER_ITEM
    if settings.evaluate:
        bytes_per_item += _RANKING_BYTES_PER_ITEM
    bytes_per_event = _BYTES_PER_ORDERED_EVENT if task.is_ordered else _BYTES_PER_BASKET_EVENT
    return item_count * bytes_per_item + event_count * bytes_per_event


def count_concurrent_steps(corpus: Corpus, settings: Settings) -> int:
    """Return how many independent steps on `corpus` may run at once, within the threads and the memory limit.

    The count affects no result.
    """
    step_bytes = estimate_training_memory(len(corpus.tokens), len(corpus.vocabulary), settings)
    return max(
        1, min(settings.thread_count, get_memory_limit(settings) // (_CONCURRENCY_HEADROOM * step_bytes))
    )


def check_training_memory(corpus: Corpus, settings: Settings) -> None:
    """Raise `MemoryLimitError` if training on `corpus` would exceed the memory limit of `settings`."""
    event_count = len(corpus.tokens)
    item_count = len(corpus.vocabulary)
    required_bytes = estimate_training_memory(event_count, item_count, settings)
    limit_bytes = get_memory_limit(settings)
    if required_bytes > limit_bytes:
        raise MemoryLimitError(
            f"Training {item_count:,} items at dim {settings.dim} on {event_count:,} events "
            f"needs about {required_bytes / 1e9:.2f} GB, and the limit is {limit_bytes / 1e9:.2f} GB. "
            "Lower dim, or raise min_count or memory_limit."
        )
