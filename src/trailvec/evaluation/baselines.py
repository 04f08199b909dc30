"""Count-based rankers that a model is compared with. Each is tuned on validation cases, as the model is."""

from collections.abc import Callable

from trailvec.evaluation.validation import ValidationSet
from trailvec.evaluation.vector_scoring import replace_base_config
from trailvec.ranking.config import BaseScorerConfig, RankerConfig, build_repeat_purchase_ranker
from trailvec.ranking.features.user_history import REPEAT_FEATURES, TARGET_REPEAT_FEATURES
from trailvec.training.statistics.items import HALF_LIVES

COVISITATION_DECAY_GRID = (0.75, 0.3, 0.5, 0.9)
"""Factors by which a query item's weight falls with each step from the end. The first is the default."""
REPEAT_WEIGHT_GRID = (0.1, -1.0, 0.0, 0.03, 0.3, 1.0)
"""Weights of the query's own items, before COUNT_WEIGHT_SCALE. The first is the default."""
COUNT_WEIGHT_SCALE = 100
"""The factor on a count feature's weight, so that TIE_BREAKING_BASE only breaks ties."""
TIE_BREAKING_BASE = BaseScorerConfig(score=None, decay=1, popularity=1e-3)
"""A base scorer without vectors, which adds a small amount of popularity."""
COVISITED_CANDIDATES, SEEN_CANDIDATES, PARTNER_CANDIDATES = 100, 60, 300
"""Candidates from the query's co-visited items, from the query itself, and from one item's neighbours."""
EASE_CANDIDATES, POPULAR_CANDIDATES = 50, 20
"""Candidates with the highest EASE score, and recently popular ones."""
EASE_POPULARITY_GRID = (1e-3, 0.03, 0.1, 0.3)
"""Weights of the log of the recent count, beside an EASE score whose maximum is 1. The first breaks ties."""
MAX_TUNING_QUERIES = 1200
"""Validation queries on which each baseline is tuned."""


def build_popularity_ranker(validation: ValidationSet) -> RankerConfig:
    """Return the ranker by all-time counts, of target events if there is a target. Nothing is tuned."""
    base = BaseScorerConfig(score=None, decay=1, popularity=1, counts="sales_ever")
    return RankerConfig(name="popularity", base=base)


def tune_recent_popularity(validation: ValidationSet) -> RankerConfig:
    """Return the ranker by decayed counts whose half-life is best on `validation`."""
    ranker = build_popularity_ranker(validation).model_copy(update={"name": "recent_popularity"})
    variants = (replace_base_config(ranker, counts=f"sales_{half_life}") for half_life in HALF_LIVES)
    return validation.select_best_ranker(variants)


def tune_repeat_purchases(validation: ValidationSet) -> RankerConfig:
    """Return the ranker of a user's own items, then popular ones, whose count is best on `validation`."""
    base = build_popularity_ranker(validation).base
    feature_names = [*REPEAT_FEATURES]
    if validation.tables.has_arrays(["log_successes"]):
        feature_names += TARGET_REPEAT_FEATURES
    return validation.select_best_ranker(build_repeat_purchase_ranker(name, base) for name in feature_names)


def tune_covisitation(validation: ValidationSet) -> RankerConfig:
    """Return the co-visitation ranker, after tuning its feature, decay and repeat weight in that order."""
    is_ordered = validation.list_type.query_type == "session"
    allows_repeats = is_ordered and not validation.list_type.exclude_seen
    feature_weights = {"covisit": 1.0, "covisit_cosine": 0.3, "covisit_lately": 0.3, "covisit_count": 0.1}
    if validation.tables.has_arrays(["covisits_forward"]):
        feature_weights["covisit_forward"] = 0.1
    if validation.tables.has_arrays(["covisits_successes"]):
        feature_weights["success"] = 1.0

    def build_ranker(feature: str, decay: float, repeat_weight: float) -> RankerConfig:
        sources = {"led_to_success" if feature == "success" else "covisited": COVISITED_CANDIDATES}
        weights = {"base": 1, feature: COUNT_WEIGHT_SCALE * feature_weights[feature]}
        if allows_repeats:
            sources["seen"] = SEEN_CANDIDATES
            weights["seen_recently"] = COUNT_WEIGHT_SCALE * repeat_weight
        return RankerConfig(
            name="covisitation",
            base=TIE_BREAKING_BASE.model_copy(update={"decay": decay if is_ordered else 1}),
            is_basket=not is_ordered,
            sources=sources,
            weights=weights,
            coverage=1,
        )

    def select_best[Choice](rankers: dict[Choice, RankerConfig]) -> Choice:
        best_ranker = validation.select_best_ranker(rankers.values())
        return next(choice for choice, ranker in rankers.items() if ranker is best_ranker)

    decay, repeat_weight = COVISITATION_DECAY_GRID[0], REPEAT_WEIGHT_GRID[0]
    feature = select_best({choice: build_ranker(choice, decay, repeat_weight) for choice in feature_weights})
    if is_ordered:
        decay = select_best(
            {choice: build_ranker(feature, choice, repeat_weight) for choice in COVISITATION_DECAY_GRID}
        )
    if allows_repeats:
        repeat_weight = select_best(
            {choice: build_ranker(feature, decay, choice) for choice in REPEAT_WEIGHT_GRID}
        )
    return build_ranker(feature, decay, repeat_weight)


def tune_cooccurrence(validation: ValidationSet) -> RankerConfig:
    """Return the ranker of one item's co-occurring items, by cosine or by fraction, whichever is better."""
    return validation.select_best_ranker(
        RankerConfig(
            name="cooccurrence",
            base=TIE_BREAKING_BASE,
            sources={"partners": PARTNER_CANDIDATES},
            weights={"base": 1, feature: COUNT_WEIGHT_SCALE},
            coverage=1,
        )
        for feature in ("covisit_cosine", "covisit")
    )


def tune_ease(validation: ValidationSet) -> RankerConfig:
    """Return the ranker by the linear item-to-item model, with the best weight of recent popularity."""
    is_history = validation.list_type.query_type == "history"
    key = "history_ease" if is_history else "ease"
    sources = {key: EASE_CANDIDATES, "best_sellers": POPULAR_CANDIDATES}
    if not validation.list_type.exclude_seen:
        sources["taken_before" if is_history else "seen"] = SEEN_CANDIDATES
    return validation.select_best_ranker(
        RankerConfig(
            name="ease",
            base=BaseScorerConfig(score=None, decay=1, popularity=1, counts="sales_medium"),
            is_basket=not is_history,
            sources=sources,
            weights={"base": popularity, f"{key}_relative": 1},
            coverage=1,
            is_pointwise=is_history,
        )
        for popularity in EASE_POPULARITY_GRID
    )


BASELINES: dict[str, Callable[[ValidationSet], RankerConfig]] = {
    "popularity": build_popularity_ranker,
    "recent_popularity": tune_recent_popularity,
    "buy_again": tune_repeat_purchases,
    "covisitation": tune_covisitation,
    "cooccurrence": tune_cooccurrence,
    "ease": tune_ease,
}
"""The function that returns each baseline. Models store the keys, and metrics are named after them."""


def tune_baselines(validation: ValidationSet) -> dict[str, RankerConfig]:
    """Return the tuned baselines of `validation`'s list type, by key."""
    sample = validation.take_first_queries(MAX_TUNING_QUERIES)
    return {name: BASELINES[name](sample) for name in validation.list_type.baselines}
