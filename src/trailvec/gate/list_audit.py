"""Audits the similar-item lists of the most frequent items, for defects that barely change a hit rate."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from trailvec.data.ragged import FloatArray, IntArray, RaggedArray, find_indices
from trailvec.evaluation.list_differences import find_list_differences
from trailvec.gate import thresholds
from trailvec.gate.list_statistics import (
    compute_list_statistics,
    count_recent_events,
    rank_similar_items,
    select_audit_items,
)
from trailvec.gate.pair_rules import PairRule, check_pair_rules
from trailvec.gate.results import CheckResult, FailureCode, NoteCode, SkipCode
from trailvec.gate.versions import ModelVersion, VersionPair
from trailvec.model import Model
from trailvec.model.audit import ItemExposure, ListAudit, ListStatistics

MAX_REPORTED_ITEMS = 5
"""Items with the highest exposure that are recorded, and that are examined for a surge."""


def audit_lists(
    candidate: ModelVersion, pair: VersionPair | None, pair_rules: Sequence[PairRule]
) -> tuple[ListAudit, list[CheckResult]]:
    """Describe the candidate's lists, and check them against the champion's and the user's rules.

    Args:
        candidate: The version to audit.
        pair: The candidate and the champion. If None, only `pair_rules` can fail.
        pair_rules: The item pairs that must, or must not, be neighbours.

    Returns:
        The audit that the model stores, and the findings.
    """
    model, champion_model = candidate.model, pair.reference.model if pair else None
    item_ids = select_audit_items(model, champion_model)
    corpus = candidate.corpus
    if pair and (corpus is None or pair.changed_filter == "min_count"):
        corpus = pair.reference.corpus or corpus  # It includes the demand for items that min_count dropped.
    demand = count_recent_events(corpus) if corpus else model.vocabulary
    is_timed = corpus is not None and corpus.times is not None
    # Joining ids into products lowers the number of distinct listed items, which is no defect.
    one_per_product = champion_model is None or champion_model.retriever.products is not None
    lists = rank_similar_items(model, item_ids, one_per_product=one_per_product)
    exposures, champion_exposures = _compute_exposures(model, lists), None
    statistics = compute_list_statistics(model, champion_model, lists, demand, is_timed)
    audit = ListAudit(lists=len(item_ids), statistics=statistics)
    results: list[CheckResult] = []
    if pair:
        champion = pair.reference
        champion_lists = rank_similar_items(champion.model, item_ids)
        champion_statistics = compute_list_statistics(champion.model, model, champion_lists, demand, is_timed)
        item_map = find_indices(
            model.retriever.item_table["item"], champion.model.retriever.item_table["item"]
        )
        # The index -1 of an item that the champion lacks selects the appended 0.
        champion_exposures = np.append(_compute_exposures(champion.model, champion_lists), 0)[item_map]
        # The copies' cached search tables are freed when this call returns.
        models = {"this version": (replace(model), None), champion.name: (replace(champion.model), None)}
        audit = audit.with_changes(
            champion=champion.number,
            champion_statistics=champion_statistics,
            changed_lists=find_list_differences(models) if len(item_ids) else [],
        )
        results += _check_statistics(statistics, champion_statistics)
        if len(item_ids) < thresholds.MIN_SURGE_LISTS:
            results.append(CheckResult(SkipCode.TOO_FEW_LISTS, len(item_ids), thresholds.MIN_SURGE_LISTS))
        else:
            results += _check_surges(pair, exposures, champion_exposures, item_map)
        results = [replace(result, reference_name=champion.name) for result in results]
    pair_checks, pair_results = check_pair_rules(model, pair_rules)
    top_exposures = list(_describe_top_exposures(model, exposures, champion_exposures))
    return audit.with_changes(exposures=top_exposures, pairs=pair_checks), results + pair_results


def _compute_exposures(model: Model, lists: IntArray) -> FloatArray:
    """Return the fraction of `lists` that holds each item of `model`, shape (items,)."""
    return np.bincount(lists[lists >= 0], minlength=len(model.retriever.id_map)) / max(len(lists), 1)


def _describe_top_exposures(
    model: Model, exposures: FloatArray, champion_exposures: FloatArray | None
) -> Iterator[ItemExposure]:
    item_table, count = model.retriever.item_table, min(MAX_REPORTED_ITEMS, np.count_nonzero(exposures))
    for index in np.argsort(-exposures, kind="stable")[:count].tolist():
        yield ItemExposure(
            item=item_table["item"][index].as_py(),
            label=item_table["label"][index].as_py(),
            share=exposures[index],
            champion_share=None if champion_exposures is None else champion_exposures[index],
        )


def _check_statistics(statistics: ListStatistics, champion: ListStatistics) -> Iterator[CheckResult]:
    """Yield the findings on low-demand items, coverage and the catalogue, relative to the champion."""
    for code, fraction, baseline in (
        (FailureCode.RARE_ITEMS, statistics.rare, champion.rare),
        (FailureCode.INACTIVE_ITEMS, statistics.dead, champion.dead),
    ):
        if fraction is None or baseline is None:
            continue
        max_fraction = baseline + thresholds.MAX_LOW_DEMAND_INCREASE
        if fraction > max_fraction:
            yield CheckResult(code, fraction, max_fraction, baseline)
    min_reach = thresholds.MIN_REACH_RATIO * champion.reach
    if statistics.reach < min_reach:
        yield CheckResult(FailureCode.LOW_REACH, statistics.reach, min_reach, champion.reach)
    min_filled = thresholds.MIN_FILLED_SLOT_RATIO * champion.filled
    min_distinct = thresholds.MIN_DISTINCT_ITEM_RATIO * champion.distinct
    if statistics.filled < min_filled:
        yield CheckResult(FailureCode.EMPTY_SLOTS, statistics.filled, min_filled, champion.filled)
    elif statistics.distinct < min_distinct:
        yield CheckResult(
            FailureCode.FEW_DISTINCT_ITEMS, statistics.distinct, min_distinct, champion.distinct
        )
    if statistics.catalog is None and champion.catalog is not None:
        yield CheckResult(NoteCode.NO_CATALOG)
    elif statistics.catalog and champion.catalog:
        yield from _check_attributes(statistics.catalog, champion.catalog)


def _check_attributes(counts: dict[str, int], champion_counts: dict[str, int]) -> Iterator[CheckResult]:
    """Yield a failure for the first attribute that far fewer items have a value for."""
    for name, champion_count in champion_counts.items():
        # Removing or renaming a column is the user's choice, so the fullest column replaces a missing one.
        count = counts.get(name, max(counts.values()))
        min_count = thresholds.MIN_ATTRIBUTE_RATIO * champion_count
        if count < min_count:
            yield CheckResult(FailureCode.ATTRIBUTE_LOST, count, min_count, champion_count, subjects=(name,))
            return


def _check_surges(
    pair: VersionPair, exposures: FloatArray, champion_exposures: FloatArray, champion_indices: IntArray
) -> Iterator[CheckResult]:
    """Yield a note for each surge in exposure that demand explains, up to a failure for one it does not."""
    is_exempt = (champion_indices >= 0) & (champion_indices < thresholds.SURGE_EXEMPT_ITEMS)
    is_widespread = exposures >= thresholds.MIN_SURGE_EXPOSURE
    has_increased = exposures > thresholds.MIN_SURGE_RATIO * champion_exposures
    surged_items = np.flatnonzero(is_widespread & has_increased & ~is_exempt)
    surged_items = surged_items[np.argsort(-exposures[surged_items], kind="stable")]
    for index in surged_items[:MAX_REPORTED_ITEMS].tolist():
        item_id = pair.candidate.model.retriever.item_table["item"][index].as_py()
        demand = _compute_demand(pair, item_id)
        is_explained = demand >= thresholds.MIN_SURGE_DEMAND
        yield CheckResult(
            code=NoteCode.EXPLAINED_SURGE if is_explained else FailureCode.EXPOSURE_SURGE,
            observed=float(exposures[index]),
            threshold=thresholds.MIN_SURGE_EXPOSURE,
            baseline=float(champion_exposures[index]),
            subjects=(item_id,),
            traffic_fraction=demand,
        )
        if not is_explained:
            return


def _compute_demand(pair: VersionPair, item_id: str) -> float:
    """Return the fraction of the users since the champion who have an event on `item_id`.

    Only returning users count if there are enough of them. Otherwise each new session counts as one user.
    """
    if pair.candidate.corpus is None:
        return 0
    is_consistent = pair.is_reference_data_retained or pair.is_disjoint
    if pair.retained_session_fraction is not None and not is_consistent:
        return 0  # The log has rewritten the champion's sessions, so its counts are unreliable.
    corpus, is_new = pair.candidate_corpus, pair.mask_new_sessions()
    sessions = np.arange(corpus.session_count) if is_new is None else np.flatnonzero(is_new)
    user_keys: IntArray = sessions
    if corpus.users is not None and is_new is not None:
        users = corpus.users[sessions]
        is_returning = (users >= 0) & np.isin(users, corpus.users[~is_new])
        if len(np.unique(users[is_returning])) >= thresholds.MIN_RETURNING_USERS:
            sessions, user_keys = sessions[is_returning], users[is_returning]
    events = RaggedArray(corpus.tokens, corpus.offsets).take_rows(sessions)
    (item_index,) = find_indices(pa.array([item_id]), corpus.vocabulary["item"])
    user_count = len(np.unique(user_keys[events.row_indices[events.values == item_index]]))
    return user_count / len(np.unique(user_keys)) if user_count >= thresholds.MIN_DEMAND_USERS else 0
