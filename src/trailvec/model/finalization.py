"""Prepare a trained model for serving: attach its catalogue, inferred items, rules and search indexes."""

import zlib
from collections.abc import Mapping
from dataclasses import replace
from datetime import timedelta

import numpy as np
import pyarrow as pa

from trailvec.data.corpus import Corpus
from trailvec.data.id_map import IdList
from trailvec.errors import DataError
from trailvec.model.catalog.summary import list_column_warnings
from trailvec.model.catalog.table import align_catalog
from trailvec.model.indexing import attach_indexes
from trailvec.model.model import Model
from trailvec.ranking.config import RankerSet
from trailvec.ranking.content import CONTENT_FEATURES
from trailvec.ranking.eligibility import EligibilityRules
from trailvec.ranking.filters import Filters
from trailvec.settings import Settings
lazy from trailvec.model.catalog.cold_start import attach_catalog


def finalize_model(
    model: Model,
    settings: Settings,
    catalog: pa.Table | None = None,
    denied: IdList | None = None,
    corpus: Corpus | None = None,
    max_new_items: int | None = None,
) -> Model:
    """Return the model as it is saved and served. No learned vector changes.

    Args:
        model: A trained model. If it was finalized before, its catalogue, rules and indexes are replaced.
        settings: The retrieval settings and the seed.
        catalog: The user's catalogue, as read.
        denied: The ids that no list may hold.
        corpus: The sessions on which the exposure of inferred items is calibrated. Default: single items.
        max_new_items: The number of catalogue items with no events to sample. Default: all of them.

    Raises:
        DataError: The catalogue is invalid, or the rules exclude every item.
    """
    rankers = strip_catalog_weights(model.rankers, keep_content_weights=catalog is not None)
    model = replace(
        model,
        rankers=rankers,
        unknown=settings.unknown,
        catalog=None,
        inferred=None,
        indexes={},
    )
    if catalog is not None:
        catalog = align_catalog(catalog, model.vocabulary, settings)
        if max_new_items is not None:
            catalog = _sample_new_items(catalog, len(model.vocabulary), max_new_items)
        model = attach_catalog(model, catalog, settings, corpus)
    model = _attach_rules(model, settings, denied)
    return attach_indexes(model, settings)


def strip_catalog_weights(
    rankers: Mapping[str, RankerSet], keep_content_weights: bool = False
) -> dict[str, RankerSet]:
    """Return the rankers without the parts that need a catalogue.

    Args:
        rankers: The rankers of each list type.
        keep_content_weights: Whether to retain the weights of content features, and remove only the scorer of
            inferred items.
    """
    stripped_rankers = {}
    for list_type, ranker_set in rankers.items():
        weights = {
            feature_name: weight
            for feature_name, weight in ranker_set.deployed.weights.items()
            if keep_content_weights or feature_name not in CONTENT_FEATURES
        }
        deployed = ranker_set.deployed.model_copy(update={"weights": weights, "new_items": None})
        stripped_rankers[list_type] = ranker_set.model_copy(update={"deployed": deployed})
    return stripped_rankers


def _sample_new_items(catalog: pa.Table, learned_count: int, max_count: int) -> pa.Table:
    """Return an aligned catalogue with at most `max_count` items after the learned ones.

    They are chosen by a hash of their ids, so that two versions of a catalogue give nearly the same sample.
    """
    new_ids = catalog["item"][learned_count:]
    if len(new_ids) <= max_count:
        return catalog
    hashes = np.fromiter(map(zlib.crc32, new_ids.cast(pa.binary()).to_pylist()), np.uint32)
    sampled_indices = learned_count + np.sort(np.argsort(hashes, kind="stable")[:max_count])
    return catalog.take(np.append(np.arange(learned_count), sampled_indices))


def _attach_rules(model: Model, settings: Settings, denied: IdList | None) -> Model:
    """Return the model with its eligibility rules, and with notes on what they exclude."""
    # Unknown ids stay denied, because a later catalogue may add them.
    denied_ids = sorted(set(denied.resolve_ids(model.retriever.id_map))) if denied else []
    rules = EligibilityRules(
        denied=tuple(denied_ids), active_within=settings.active_within, min_events=settings.min_events
    )
    model = replace(model, rules=rules)
    eligible_mask = model.retriever.eligibility.mask_eligible_items(Filters(), apply_automatic_rules=True)
    if eligible_mask is not None and not eligible_mask.any():
        raise DataError("denied, active_within and min_events leave no item for any list. Relax them.")
    notes = _describe_rules(model)
    if not notes:
        return model
    return replace(model, metadata=model.metadata.with_changes(notes=[*model.metadata.notes, *notes]))


def _describe_rules(model: Model) -> list[str]:
    """Return a note for each rule that affects the model's lists."""
    retriever, rules = model.retriever, model.rules
    notes = [] if model.catalog is None else list_column_warnings(model.catalog)

    inactive_mask = retriever.eligibility.mask_inactive_items(rules.active_within)
    inactive_items = f"{np.count_nonzero(inactive_mask):,} of {len(inactive_mask):,} items"
    if isinstance(rules.active_within, timedelta):
        day_count = rules.active_within / timedelta(days=1)
        notes.append(
            f"Lists exclude {inactive_items} with no event in the log's last {day_count:.4g} days "
            "(active_within)."
        )
    elif inactive_mask.any():
        notes.append(
            f"Lists exclude {inactive_items} that are discontinued, based on the gaps between their events. "
            "active_within=off keeps them."
        )

    if rules.min_events:
        rare_count = np.count_nonzero(retriever.counts < rules.min_events)
        notes.append(
            f"Lists exclude {rare_count:,} items with fewer than {rules.min_events:,} events (min_events)."
        )

    if rules.denied:
        known_count = np.count_nonzero(retriever.id_map.lookup_indices(list(rules.denied)) >= 0)
        note = f"Lists exclude {known_count:,} denied items."
        if known_count < len(rules.denied):
            note += f" The model does not know the other {len(rules.denied) - known_count:,} denied ids."
        notes.append(note)

    if retriever.products is not None:
        id_counts = np.bincount(retriever.products.codes.values)
        notes.append(
            f"{np.count_nonzero(id_counts > 1):,} products have several ids, by a parent in the catalogue or "
            "by a label that viewed and bought ids share. Lists hold one id of each."
        )

    support_threshold = retriever.eligibility.get_low_support_threshold(
        Filters(), retriever.get_ranker("similar")
    )
    low_support_count = np.count_nonzero(model.counts < support_threshold)
    if low_support_count:
        notes.append(
            f"{low_support_count:,} items have fewer than {support_threshold} events, so their own lists "
            "come from labels, attributes and popularity, marked fallback."
        )
    return notes
