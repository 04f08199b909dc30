"""The report's map of items: their 2-D layout, and the groupings that can colour them."""

import re
from collections import Counter
from typing import NamedTuple

import numpy as np

from trailvec.data.ragged import FloatArray, IntArray
from trailvec.evaluation.metrics import HEAD_FRACTION
from trailvec.model.retriever import Retriever
from trailvec.ranking.attributes import ATTRIBUTE_PREFIX
from trailvec.ranking.search.adjustments import build_self_exclusions
from trailvec.ranking.search.exact import find_top_k
from trailvec.ranking.search.spaces import normalize_rows

MAX_COLOURS = 12
MAX_COLOUR_ATTRIBUTES = 6
LAYOUT_NEIGHBOURS = 10
LAYOUT_ITERATIONS = 100
MIN_POINT_DISTANCE = 0.5
"""In layout units. Closer neighbours repel each other, so that no point hides another."""
_MIN_COLOURED_FRACTION = 0.3
"""Of the items. Attributes such as price have too many values for MAX_COLOURS to cover this many."""
_CATEGORY_NAME = re.compile("categor|department|genre|type|group|class|section|aisle", re.IGNORECASE)
_POPULARITY_GROUPS = ["The most popular tenth", "Less popular", "New, with no events yet"]


class ColourGrouping(NamedTuple):
    """A partition of the map's items.

    Attributes:
        name: The attribute's name, or "popularity".
        groups: The name of each group.
        codes: Each item's index in groups, or -1 for any other value.
    """

    name: str
    groups: list[str]
    codes: list[int]


def build_colour_groupings(retriever: Retriever, item_indices: IntArray) -> list[ColourGrouping]:
    """Return groupings of these items by catalogue attribute, categories first, and then by popularity."""
    prioritized_groupings = []
    for name in retriever.attributes.names:
        value_lists = retriever.item_table[ATTRIBUTE_PREFIX + name].take(item_indices).to_pylist()
        values = [value_list[0] if value_list else None for value_list in value_lists]
        value_counts = Counter(filter(None, values))
        top_counts = dict(value_counts.most_common(MAX_COLOURS))
        is_category = bool(_CATEGORY_NAME.search(name))
        coloured_fraction = sum(top_counts.values()) / len(item_indices)
        if len(value_counts) > 1 and (is_category or coloured_fraction > _MIN_COLOURED_FRACTION):
            codes = {value: code for code, value in enumerate(top_counts)}
            grouping = ColourGrouping(name, list(codes), [codes.get(value or "", -1) for value in values])
            priority = (is_category, round(coloured_fraction, 1), len(top_counts))
            prioritized_groupings.append((priority, grouping))
    prioritized_groupings.sort(key=lambda entry: entry[0], reverse=True)
    groupings = [grouping for _, grouping in prioritized_groupings[:MAX_COLOUR_ATTRIBUTES]]

    head_size = max(1, HEAD_FRACTION * retriever.learned_count)
    popularity_codes = np.digitize(item_indices, [head_size, retriever.learned_count])
    return [*groupings, ColourGrouping("popularity", _POPULARITY_GROUPS, popularity_codes.tolist())]


def project_to_2d(vectors: FloatArray) -> FloatArray:
    """Return [item_count, 2] coordinates in the unit square for vectors of shape [item_count, dim].

    The layout starts from the first two principal components. As in UMAP, nearest neighbours then attract
    and random pairs repel each other. Points are represented as complex numbers.
    """
    item_count, dim = vectors.shape
    rng = np.random.default_rng(0)
    vectors = normalize_rows(vectors - vectors.mean(axis=0))
    neighbours, _ = find_top_k(
        vectors,
        vectors,
        min(LAYOUT_NEIGHBOURS, item_count - 1),
        adjustments=build_self_exclusions(np.arange(item_count)),
    )
    components = np.linalg.eigh(vectors.T @ vectors).eigenvectors[:, ::-1].T
    initial = np.resize(components, (2, dim)) @ vectors.T
    initial = 4 * initial / (initial.std() + 1e-9) + rng.normal(0, 0.01, initial.shape)
    points = (initial[0] + 1j * initial[1]).astype(np.complex64)

    rank_weights = np.linspace(1, 0.3, neighbours.shape[1], dtype=np.float32)
    for learning_rate in np.linspace(0.5, 0, LAYOUT_ITERATIONS, endpoint=False).tolist():
        to_neighbours = points[neighbours] - points[:, None]
        from_negatives = points[:, None] - points[rng.integers(item_count, size=neighbours.shape)]
        distances = np.abs(to_neighbours)
        squared_negative_distances = np.abs(from_negatives) ** 2
        spring_extension = 1 - MIN_POINT_DISTANCE / (distances + 1e-3)
        attraction = rank_weights * to_neighbours * spring_extension / (1 + distances**2)
        repulsion = (
            3 * from_negatives / ((0.1 + squared_negative_distances) * (1 + squared_negative_distances))
        )
        points += learning_rate * (attraction + repulsion).sum(axis=1)

    coordinates = np.column_stack([points.real, points.imag])
    scaled: FloatArray = (coordinates - coordinates.min(axis=0)) / (np.ptp(coordinates, axis=0) + 1e-9)
    return scaled
