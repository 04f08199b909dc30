"""Ranker configurations as a model stores them. Field aliases are the stored keys.

One class describes vectors-only rankers, baselines, linear blends and boosted trees.
"""

from typing import Annotated

from pydantic import BaseModel, Field

LAST_ITEM_DECAY = 0.0
"""The decay that makes the last item's vector the query vector, without normalising it."""
_REPEAT_CANDIDATE_COUNT = 150
_TIE_BREAK_WEIGHT = 1e-3
"""Small enough that the base score orders only items with nearly equal repeat scores."""


class BaseScorerConfig(BaseModel, frozen=True, validate_by_name=True, serialize_by_alias=True):
    """A score that is defined for every item: `query vector @ key + popularity * log(count)`.

    Attributes:
        score: A named score of the two tables, a learned array of unit vectors, or None for no vectors.
        decay: The factor by which an event's weight falls per step from the end of its query. 1 ignores
            order. See also LAST_ITEM_DECAY.
        popularity: The weight of the log count.
        counts: A learned array that replaces the items' event counts.
    """

    score: str | None = "input"
    decay: float = 0.7
    popularity: float = 0.0
    counts: str | None = None


class NewItemScorerConfig(BaseModel, frozen=True, validate_by_name=True, serialize_by_alias=True):
    """The parameters that give probabilities to items with no events.

    Attributes:
        vectors: The score whose inferred vectors are used.
        content_weights: The weight of each content feature, by name.
        factor: Scales the probabilities. At 1, a new item is as likely as an item with similar content.
    """

    vectors: str
    content_weights: Annotated[tuple[tuple[str, float], ...], Field(alias="likeness")]
    factor: float = 1.0


class RankerConfig(BaseModel, frozen=True, validate_by_name=True, serialize_by_alias=True):
    """A ranker, which scores candidates by their features and all other items by `base`.

    Attributes:
        name: The name that reports show.
        base: The base scorer.
        is_basket: Whether a query is a set, in which order and repeats are ignored.
        sources: The maximum number of candidates from each candidate source, by its key.
        weights: A candidate's raw score is the sum of these features times their weights, plus the trees'.
        features: The input features of the trees, in order.
        trees: The trees in LightGBM's text format, which are stored in a separate file.
        coverage: The fraction of validation targets that were candidates. If set, a candidate's score is a
            probability, `coverage` times the softmax over the candidates, and candidates precede all other
            items. If None, raw scores are kept, and candidates and other items are merged by score.
        is_vectors_only: Whether the caller requested vectors only, which disables automatic eligibility
            rules.
        is_pointwise: Whether several candidates can be targets at once. A candidate's probability is then
            the sigmoid of its raw score.
        excludes_similar: Whether items similar to the query's are unsuitable, so that the fallback list
            holds popular items only.
        new_items: The scorer for items with no events, which count-based features cannot describe.
        relation: "substitute" or "complement", for a ranker that `relation_scoring` scores.
        ranks_rare_items: Whether it ranks low-support queries too, which otherwise go to the fallback.
    """

    name: str = "vectors"
    base: BaseScorerConfig = BaseScorerConfig()
    is_basket: Annotated[bool, Field(alias="baskets")] = False
    sources: dict[str, int] = {}
    weights: dict[str, float] = {}
    features: tuple[str, ...] = ()
    trees: str | None = Field(default=None, exclude=True, repr=False)
    coverage: float | None = None
    is_vectors_only: bool = Field(default=False, exclude=True)
    is_pointwise: Annotated[bool, Field(alias="independent")] = False
    excludes_similar: Annotated[bool, Field(alias="other_kinds")] = False
    new_items: NewItemScorerConfig | None = None
    relation: str | None = None
    ranks_rare_items: bool = False


class RankerSet(BaseModel, frozen=True, validate_by_name=True, serialize_by_alias=True):
    """The rankers of one list type, each with the parameters that validation selected.

    Attributes:
        deployed: The default ranker.
        vectors: The vectors-only ranker, which `blend=False` uses and exported vectors reproduce.
        baselines: The baselines, by name.
        trending_sales: For "recommend", the learned array of decayed counts that orders recent best sellers.
            None selects the default.
        relations: For similar, the rankers that were fitted on labels, by relation.
    """

    deployed: Annotated[RankerConfig, Field(alias="shipped")] = RankerConfig()
    vectors: RankerConfig = RankerConfig()
    baselines: dict[str, RankerConfig] = {}
    trending_sales: str | None = None
    relations: dict[str, RankerConfig] = {}


def build_repeat_purchase_ranker(feature: str, base: BaseScorerConfig) -> RankerConfig:
    """Return a ranker that lists the items of a user's history before all others.

    Args:
        feature: The repeat feature that orders the user's items, such as "again_1.0".
        base: Breaks ties, and orders the other items.
    """
    return RankerConfig(
        name="buy_again",
        base=base,
        sources={"taken_before": _REPEAT_CANDIDATE_COUNT},
        weights={feature: 1, "base": _TIE_BREAK_WEIGHT},
        coverage=1,
        is_pointwise=True,
    )


def build_vector_rankers(
    score: str = "input", decay: float = 0.7, popularity: float = 0.0
) -> dict[str, RankerSet]:
    """Return vectors-only rankers, by list type.

    Args:
        score: The named score of both list types.
        decay: The decay for `recommend`. At 1, queries are baskets.
        popularity: The weight of the log count for `recommend`.
    """
    similar = RankerConfig(base=BaseScorerConfig(score=score, decay=LAST_ITEM_DECAY))
    session_base = BaseScorerConfig(score=score, decay=decay, popularity=popularity)
    recommend = RankerConfig(base=session_base, is_basket=decay == 1)
    return {
        "similar": RankerSet(deployed=similar, vectors=similar),
        "recommend": RankerSet(deployed=recommend, vectors=recommend),
    }
