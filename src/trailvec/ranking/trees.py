"""Evaluation of LightGBM trees without LightGBM, whose call overhead would be most of a query's time.

The algorithm is QuickScorer (Lucchese et al., 2015). Each candidate has a bit mask of reachable leaves. A
split is tested for many candidates at once, and a value above its threshold clears the leaves of its left
subtree. The leftmost remaining leaf is the candidate's.
"""

from collections.abc import Sequence
from itertools import batched
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from trailvec.data.ragged import FloatArray, IntArray
from trailvec.ranking.intrinsics import (
    FLOAT_VECTOR,
    INT32_VECTOR,
    LANE_COUNT,
    VectorEmitter,
    create_intrinsic,
)
from trailvec.utils.intrinsics import FLOAT, INT32, INT64, get_row_address
from trailvec.utils.jit import compile_kernel

MAX_LEAVES = 32
"""The bits of a leaf mask."""
_ALL_LEAVES = 2**MAX_LEAVES - 1
_VECTOR_COUNT = 4
"""The vectors of leaf masks that stay in registers while a tree's splits are tested."""
_BLOCK_SIZE = _VECTOR_COUNT * LANE_COUNT
_VALUE_BYTES, _INDEX_BYTES = 4, 8
_VECTOR_BYTES = _VALUE_BYTES * LANE_COUNT


class TreeEnsemble(NamedTuple):
    """Trees as flat arrays.

    Attributes:
        split_offsets: [tree + 1]. Tree t has the splits in `split_offsets[t]:split_offsets[t + 1]`.
        features: int64 [split], the row of the feature matrix that it tests.
        thresholds: float32 [split].
        masks: uint32 [split], the leaves that remain reachable for a value above the threshold.
        leaf_values: float32 [tree, MAX_LEAVES], from left to right.
    """

    split_offsets: IntArray
    features: IntArray
    thresholds: FloatArray
    masks: IntArray
    leaf_values: FloatArray


class _Split(NamedTuple):
    feature: int
    threshold: float
    mask: int


def parse_trees(text: str, feature_indices: Sequence[int]) -> TreeEnsemble:
    """Return the ensemble that a LightGBM model describes.

    Args:
        text: The model in LightGBM's text format, with at most MAX_LEAVES leaves per tree.
        feature_indices: For each input of the model, its row in the feature matrix that will be scored.
    """
    tree_texts = text.partition("end of trees")[0].split("\nTree=")[1:]
    splits: list[_Split] = []
    split_offsets = [0]
    leaf_values = np.zeros((len(tree_texts), MAX_LEAVES), np.float32)
    for tree_text, tree_leaf_values in zip(tree_texts, leaf_values, strict=True):
        assignments = (line.partition("=") for line in tree_text.splitlines())
        tree = {key: values.split() for key, _, values in assignments}
        root = 0 if tree["split_feature"] else ~0  # A tree with no split is a single leaf.
        _flatten_subtree(tree, root, 0, splits, tree_leaf_values)
        split_offsets.append(len(splits))
    inputs, exact_thresholds, masks = np.array(splits, np.float64).reshape(-1, len(_Split._fields)).T
    # The largest float32 that does not exceed a threshold splits float32 values just as the threshold does.
    thresholds = exact_thresholds.astype(np.float32)
    thresholds = np.where(thresholds > exact_thresholds, np.nextafter(thresholds, -np.inf), thresholds)
    features = np.array(feature_indices, np.int64)[inputs.astype(int)]
    return TreeEnsemble(np.array(split_offsets), features, thresholds, masks.astype(np.uint32), leaf_values)


def _flatten_subtree(
    tree: dict[str, list[str]], node: int, first_leaf: int, splits: list[_Split], leaf_values: FloatArray
) -> int:
    """Record the splits and leaves below `node`, and return the next free leaf number.

    Leaves are numbered from `first_leaf`, left to right. LightGBM writes its leaf n as the node ~n.
    """
    if node < 0:
        leaf_values[first_leaf] = float(tree["leaf_value"][~node])
        return first_leaf + 1
    first_right_leaf = _flatten_subtree(tree, int(tree["left_child"][node]), first_leaf, splits, leaf_values)
    left_leaves = 2**first_right_leaf - 2**first_leaf
    feature, threshold = int(tree["split_feature"][node]), float(tree["threshold"][node])
    splits.append(_Split(feature, threshold, _ALL_LEAVES - left_leaves))
    return _flatten_subtree(tree, int(tree["right_child"][node]), first_right_leaf, splits, leaf_values)


def _emit_tree(emitter: VectorEmitter, *arguments: Any) -> None:
    """Emit the LLVM instructions of `_add_tree_to_block`."""
    features, thresholds, masks, split_count, leaf_values, block, scores = arguments
    builder = emitter.builder
    leaf_masks = [emitter.create_variable(INT32_VECTOR([-1] * LANE_COUNT)) for _ in range(_VECTOR_COUNT)]
    with emitter.open_loop(INT64(0), split_count) as loop:
        feature = emitter.load_value(emitter.add_offset(features, loop.index, _INDEX_BYTES), 0, INT64)
        row = emitter.add_offset(block, feature, _VALUE_BYTES * _BLOCK_SIZE)
        threshold = emitter.load_broadcast(emitter.add_offset(thresholds, loop.index, _VALUE_BYTES), 0, FLOAT)
        mask = emitter.load_broadcast(emitter.add_offset(masks, loop.index, _VALUE_BYTES), 0, INT32)
        for index, leaf_mask in enumerate(leaf_masks):
            values = emitter.load_value(row, _VECTOR_BYTES * index, FLOAT_VECTOR)
            is_above = builder.fcmp_ordered(">", values, threshold)
            reachable = builder.load(leaf_mask)
            builder.store(builder.select(is_above, builder.and_(reachable, mask), reachable), leaf_mask)
    for index, leaf_mask in enumerate(leaf_masks):
        outputs = _emit_leaf_lookup(emitter, leaf_values, builder.load(leaf_mask))
        previous_scores = emitter.load_value(scores, _VECTOR_BYTES * index, FLOAT_VECTOR)
        emitter.store_value(scores, _VECTOR_BYTES * index, builder.fadd(previous_scores, outputs))


def _emit_leaf_lookup(emitter: VectorEmitter, leaf_values: Any, leaf_masks: Any) -> Any:
    """Return the value of each lane's leftmost reachable leaf.

    Each bit of the leaf's number selects between pairs of values, which halves them. That needs neither a
    gather nor a scalar step.
    """
    builder = emitter.builder
    name = f"llvm.cttz.v{LANE_COUNT}i32"
    leaves = emitter.call_function(name, INT32_VECTOR, leaf_masks, ir.IntType(1)(True))
    values = [emitter.load_broadcast(leaf_values, _VALUE_BYTES * leaf, FLOAT) for leaf in range(MAX_LEAVES)]
    for bit in range(MAX_LEAVES.bit_length() - 1):
        bit_values = builder.and_(leaves, INT32_VECTOR([1 << bit] * LANE_COUNT))
        is_set = builder.icmp_unsigned("!=", bit_values, INT32_VECTOR(None))
        values = [builder.select(is_set, odd, even) for even, odd in batched(values, 2, strict=True)]
    return values[0]


_add_tree_to_block = create_intrinsic(_emit_tree)
"""Adds one tree's output to the scores of _BLOCK_SIZE candidates.

Args:
    features, thresholds, masks: The addresses of the tree's first split in those arrays of `TreeEnsemble`.
    split_count: The number of its splits.
    leaf_values: The address of its float32 [MAX_LEAVES].
    block: The address of float32 [feature, _BLOCK_SIZE].
    scores: The address of float32 [_BLOCK_SIZE].
"""


@compile_kernel
def add_tree_scores(trees: TreeEnsemble, feature_values: FloatArray, scores: FloatArray) -> None:
    """Add the ensemble's output to each candidate's score, in place.

    Args:
        trees: The ensemble.
        feature_values: float32 [feature, candidate].
        scores: float32 [candidate].
    """
    block = np.zeros((len(feature_values), _BLOCK_SIZE), np.float32)
    block_scores = np.zeros(_BLOCK_SIZE, np.float32)
    for start in range(0, len(scores), _BLOCK_SIZE):
        count = min(_BLOCK_SIZE, len(scores) - start)
        for feature in range(len(feature_values)):
            for position in range(count):
                block[feature, position] = feature_values[feature, np.uint64(start + position)]
        for position in range(count):
            block_scores[position] = scores[start + position]
        for tree in range(len(trees.leaf_values)):
            first_split = trees.split_offsets[tree]
            arguments = (
                get_row_address(trees.features, first_split),
                get_row_address(trees.thresholds, first_split),
                get_row_address(trees.masks, first_split),
                trees.split_offsets[tree + 1] - first_split,
                get_row_address(trees.leaf_values, tree),
                get_row_address(block, 0),
                get_row_address(block_scores, 0),
            )
            _add_tree_to_block(arguments)
        for position in range(count):
            scores[start + position] = block_scores[position]
