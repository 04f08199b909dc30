"""Selection and construction of a model's approximate indexes."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property

from trailvec.model.model import Model
from trailvec.model.retriever import Retriever
from trailvec.ranking.config import BaseScorerConfig
from trailvec.ranking.search.adjustments import build_self_exclusions
from trailvec.ranking.search.approximate import MIN_INDEXED_ITEMS, ApproximateIndex, IndexConfig, build_index
from trailvec.ranking.search.spaces import normalize_rows
from trailvec.settings import Settings
lazy from trailvec.model.catalog.cold_start import sample_weighted_indices

AUTO_INDEX_MIN_ITEMS = 500_000
"""From this size, one exact query takes over 10 ms and the lists of all items take minutes."""
RECALL_TOLERANCE = 0.03
"""Recall is measured on other queries than it was tuned on, so it may be this far below `index_recall`."""
MAX_SCANNED_FRACTION = 0.5
"""An automatic index is discarded unless it scans a smaller fraction of the items."""


class _LazyIndexes(Mapping[str, ApproximateIndex]):
    """Automatic indexes, which the first query or save builds.

    Building takes longer than training, and some callers need only the vectors.
    """

    def __init__(self, model: Model, settings: Settings) -> None:
        self._model = model
        self._settings = settings

    @cached_property
    def _indexes(self) -> dict[str, ApproximateIndex]:
        return {
            name: index
            for name, index in _build_indexes(self._model, self._settings).items()
            if _has_target_recall(index, self._settings) and index.scanned_fraction < MAX_SCANNED_FRACTION
        }

    def __getitem__(self, name: str) -> ApproximateIndex:
        return self._indexes[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._indexes)

    def __len__(self) -> int:
        return len(self._indexes)


def attach_indexes(model: Model, settings: Settings) -> Model:
    """Return the model with the indexes that `settings.index` selects, and notes about them.

    Args:
        model: A model with its final rankers and catalogue.
        settings: Supplies `index`, `index_recall` and `seed`.
    """
    indexes: Mapping[str, ApproximateIndex]
    if settings.index == "auto" and len(model.vocabulary) >= AUTO_INDEX_MIN_ITEMS:
        indexes = _LazyIndexes(model, settings)
        notes = ["Search is approximate where that reaches index_recall. index=exact turns that off."]
    elif settings.index == "approximate" and len(model.vocabulary) >= MIN_INDEXED_ITEMS:
        indexes = _build_indexes(model, settings)
        notes = [
            f"The index for {name} finds only {index.config.recall_at_20:.0%} of the exact top 20, "
            f"where index_recall asks for {settings.index_recall:.0%}. "
            "Use index=exact, or exact=True in a query."
            for name, index in indexes.items()
            if not _has_target_recall(index, settings)
        ]
    else:
        return model
    metadata = model.metadata.with_changes(notes=[*model.metadata.notes, *notes])
    return replace(model, indexes=indexes, metadata=metadata)


def _build_indexes(model: Model, settings: Settings) -> dict[str, ApproximateIndex]:
    """Return an index for each deployed ranker, and for vectors-only neighbours if their score differs."""
    indexes = {
        list_type: _build_base_index(model, list_type, rankers.deployed.base, settings)
        for list_type, rankers in model.rankers.items()
    }
    deployed = model.rankers["similar"].deployed.base
    vectors_only = model.rankers["similar"].vectors.base
    if (deployed.score, deployed.popularity) != (vectors_only.score, vectors_only.popularity):
        indexes["similar_vectors"] = _build_base_index(model, "similar", vectors_only, settings)
    return {name: index for name, index in indexes.items() if index is not None}


def _has_target_recall(index: ApproximateIndex, settings: Settings) -> bool:
    return index.config.recall_at_20 >= settings.index_recall - RECALL_TOLERANCE


def _build_base_index(
    model: Model, list_type: str, base: BaseScorerConfig, settings: Settings
) -> ApproximateIndex | None:
    """Return an index for a base scorer, tuned on a sample of learned items. None if it uses no vectors."""
    if base.score is None:
        return None
    retriever = Retriever(model)  # A temporary retriever, so that its derived tables are freed.
    tables = retriever.get_tables(list_type)
    space = tables.get_space(base.score)
    sample = sample_weighted_indices(retriever.counts > 0, settings.seed)
    return build_index(
        IndexConfig(score=base.score, popularity=base.popularity),
        keys=space.keys,
        bias=tables.get_popularity_bias(base) if base.popularity else None,
        queries=normalize_rows(space.queries[sample]),
        adjustments=build_self_exclusions(sample),
        target_recall=settings.index_recall,
        seed=settings.seed,
    )
