"""The rankers for substitutes and complements, and the co-occurrence statistics behind them."""

from collections.abc import Mapping

import numpy as np

from trailvec.data.ragged import FloatArray, IntArray
from trailvec.errors import DataError
from trailvec.ranking.config import LAST_ITEM_DECAY, BaseScorerConfig, RankerConfig
from trailvec.ranking.tables import NamedArrays
lazy from trailvec.ranking.sparse import SparseItemMatrix, lookup_pair_values

RELATIONS = ("substitute", "complement")

LABEL_MATRICES = frozendict(substitute="bought_instead", complement="bought_by_user")
"""The stored counts of each relation's labels. Only a log with views and purchases gives them."""

_INPUT_CONTEXT_BASE = BaseScorerConfig(score="input-context", decay=1)
_FIXED_RANKERS = {
    "substitute": RankerConfig(
        name="fixed",
        relation="substitute",
        base=BaseScorerConfig(score="input", decay=1),
        sources={
            "alike": 45,
            "same_company": 60,
            "described_alike": 40,
            "same_type": 60,
            "nearest": 40,
            "bought_instead": 40,
        },
        weights={"substitute": 1},
        is_pointwise=True,
        ranks_rare_items=True,
        coverage=1,
    ),
    "complement": RankerConfig(
        name="fixed",
        relation="complement",
        base=_INPUT_CONTEXT_BASE,
        sources={
            "alike": 45,
            "same_company": 60,
            "same_design": 30,
            "taken_with": 150,
            "taken_with_type": 40,
            "nearest": 30,
        },
        weights={"complement": 1},
        excludes_similar=True,
        is_pointwise=True,
        ranks_rare_items=True,
        coverage=1,
    ),
}
COUNTING_RANKERS = {
    relation: RankerConfig(
        name="cooccurrence",
        base=BaseScorerConfig(score=None, decay=1, popularity=1),
        sources=sources,
        weights={f"{relation}_count": 1},
        excludes_similar=relation == "complement",
        ranks_rare_items=True,
        coverage=1,
    )
    for relation, sources in {
        "substitute": {"bought_instead": 40, "taken_with": 150, "same_type": 60},
        "complement": {"taken_with": 150, "taken_with_type": 40},
    }.items()
}
"""The baselines, which list the items that were counted most often with the query item or with its type."""
_VECTOR_RANKERS = {
    "substitute": RankerConfig(base=BaseScorerConfig(score="input", decay=LAST_ITEM_DECAY)),
    "complement": RankerConfig(
        relation="complement",
        base=_INPUT_CONTEXT_BASE,
        sources={"nearest": 200},
        weights={"context_product_last": 1, "input_cosine": -3},
        excludes_similar=True,
        coverage=1,
    ),
}
"""For a model that stores no co-occurrence counts."""
_VECTORS_ONLY_RANKERS = {
    relation: ranker.model_copy(update={"is_vectors_only": True})
    for relation, ranker in _VECTOR_RANKERS.items()
}


def get_relation_ranker(
    relation: str, arrays: NamedArrays, fitted_rankers: Mapping[str, RankerConfig], blend: bool = True
) -> RankerConfig:
    """Return the ranker of a relation.

    Args:
        relation: One of RELATIONS.
        arrays: The model's learned arrays. Without co-occurrence counts, the ranker uses vectors.
        fitted_rankers: The rankers that were fitted on labels. Other relations have fixed weights.
        blend: False selects the vectors-only ranker.

    Raises:
        DataError: If `relation` is unknown.
    """
    if not isinstance(relation, str) or relation not in RELATIONS:
        raise DataError(f"relation cannot be {relation!r:.80}: choose {' or '.join(RELATIONS)}.")
    if not blend:
        return _VECTORS_ONLY_RANKERS[relation]
    if not has_cooccurrence_counts(arrays):
        return _VECTOR_RANKERS[relation]
    if relation in fitted_rankers and has_label_counts(arrays):
        return fitted_rankers[relation]
    return _FIXED_RANKERS[relation]


def has_cooccurrence_counts(arrays: NamedArrays) -> bool:
    """Return whether `arrays` has the counts that all but the vector rankers read."""
    return "pairs_items" in arrays


def has_label_counts(arrays: NamedArrays) -> bool:
    """Return whether `arrays` has the LABEL_MATRICES, and each item's purchases."""
    return "purchases" in arrays


def list_cooccurrence_matrices(arrays: NamedArrays) -> list[str]:
    """Return the matrix names in `arrays`: that of all events, then that of purchases if there is one."""
    return [name for name in ("pairs", "bought") if f"{name}_items" in arrays]


def lookup_cooccurrence(
    matrix: SparseItemMatrix, marginals: FloatArray, first_items: IntArray, second_items: IntArray
) -> tuple[FloatArray, FloatArray]:
    """Return the observed and the expected number of sessions that hold each pair of items.

    Args:
        matrix: Session counts. A pair that it does not store has an observed count of 0.
        marginals: [learned item], scaled so that a product of two is their count under independence.
        first_items: Item indices [pair]. An inferred item has an expected count of 0.
        second_items: Item indices [pair].
    """
    first_marginals, second_marginals = (
        marginals.take(items, mode="clip") * (items < len(marginals)) for items in (first_items, second_items)
    )
    return lookup_pair_values(matrix, first_items, second_items), first_marginals * second_marginals


def compute_log_lift(observed: FloatArray, expected: FloatArray, prior: FloatArray | float) -> FloatArray:
    """Return `log(observed / expected)`, shrunk towards 0 by adding `prior` sessions to both counts."""
    log_lifts: FloatArray = np.log((observed + prior) / (expected + prior))
    return log_lifts
