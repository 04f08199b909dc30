"""Export a model's vectors and neighbour lists for other tools. Every file is written atomically."""

import json
from collections.abc import Iterator
from os import PathLike
from pathlib import Path

import numpy as np
import pyarrow as pa

from trailvec import schemas
from trailvec.data.queries import Queries
from trailvec.data.ragged import FloatArray, RaggedArray
from trailvec.errors import DataError
from trailvec.model.evidence import lookup_pair_evidence
from trailvec.model.export_formats import write_csv, write_parquet, write_word2vec
from trailvec.model.model import Model
from trailvec.model.paging import validate_k
from trailvec.model.result_lists import flatten_lists
from trailvec.model.results import RESULT_SOURCES
from trailvec.ranking.config import RankerConfig
from trailvec.ranking.filters import Filters
from trailvec.ranking.search.spaces import normalize_rows
from trailvec.utils.filesystem import write_atomically
from trailvec.utils.progress import show_progress

VECTOR_TABLES = ("keys", "queries", "input", "context")

# The batch sizes bound an export's memory to some tens of megabytes.
PARQUET_BATCH_SIZE = 1 << 23
"""Vector components in one Parquet row group."""
WORD2VEC_BATCH_SIZE = 1 << 21
"""Vector components that are formatted together, each of which becomes a string in the text format."""
LIST_BATCH_SIZE = 1 << 19
"""List entries that are ranked and written together."""
_MIN_BATCH_LIST_LENGTH = 20
"""A shorter list counts as this long, because ranking a query needs memory regardless of k."""

type ExportPath = str | PathLike[str]


def export_vectors(model: Model, path: ExportPath, table: str = "keys", use: str = "similar") -> list[Path]:
    """Write a table of vectors, and return the files written.

    Args:
        model: The model.
        path: The file. Its suffix selects the format: .parquet, .npy, or word2vec's .txt, .vec or .bin.
        table: "input" and "context" hold the learned rows. "queries" and "keys" add the inferred rows, and
            their dot product is the model's vector score.
        use: "similar" or "recommend": whose score "queries" and "keys" reproduce.
    """
    path = _validate_suffix(path, (".parquet", ".npy", ".txt", ".vec", ".bin"), "vectors")
    suffix = path.suffix.lower()
    vectors = _build_vector_table(model, table, use)
    item_table = model.retriever.item_table.select(["item", "label"]).slice(0, len(vectors))
    output_paths = get_output_paths(path)
    with write_atomically(path) as temporary_path:
        if suffix == ".parquet":
            write_parquet(temporary_path, _iter_vector_batches(item_table, vectors, len(model.vocabulary)))
        elif suffix == ".npy":
            with temporary_path.open("wb") as file:
                np.save(file, vectors)
            with write_atomically(output_paths[1]) as temporary_ids_path:
                temporary_ids_path.write_text(json.dumps(item_table["item"].to_pylist()))
        else:
            batch_row_count = max(1, WORD2VEC_BATCH_SIZE // vectors.shape[1])
            write_word2vec(temporary_path, item_table["item"], vectors, batch_row_count, suffix == ".bin")
    return output_paths


def get_output_paths(path: Path) -> list[Path]:
    """Return the files that an export writes.

    Args:
        path: The export's destination. A .npy file has its ids in a second file.
    """
    return [path, path.with_suffix(".items.json")] if path.suffix.lower() == ".npy" else [path]


def export_neighbours(
    model: Model,
    path: ExportPath,
    k: int = 10,
    use: str = "similar",
    filters: Filters | None = None,
    exact: bool = False,
    blend: bool = True,
    relation: str | None = None,
    is_feed: bool = False,
) -> list[Path]:
    """Write every item's top k, and return the files written.

    Args:
        model: The model.
        path: The file, ending in .parquet or .csv.
        k: The number of neighbours of each item.
        use: "similar" for the item's similar items, or "recommend" for the list of a session of that item.
        filters: The filters, as for a query.
        exact: Do not use the model's approximate index.
        blend: False ranks by the vectors alone.
        relation: "substitute" or "complement", as for `Model.similar_batch`.
        is_feed: Whether a program reads the CSV file, so that plain ids such as `-aB3x` are not escaped.
    """
    _validate_list_type(use)
    ranker = model.retriever.get_ranker(use, blend, relation=relation)
    batches = _iter_neighbour_batches(model, use, validate_k(k), ranker=ranker, filters=filters, exact=exact)
    return write_list_batches(path, batches, "neighbours", is_feed)


def validate_list_path(path: ExportPath, content_name: str) -> Path:
    """Return path as a Path, or raise a DataError if its format cannot hold lists.

    Args:
        path: The export's destination.
        content_name: What is exported, for the error message.
    """
    return _validate_suffix(path, (".parquet", ".csv"), content_name)


def write_list_batches(
    path: ExportPath,
    batches: Iterator[pa.Table],
    content_name: str,
    is_feed: bool,
    *,
    private: bool = False,
) -> list[Path]:
    """Write lists as Parquet or CSV, and return the files written.

    Args:
        path: The file, whose suffix selects the format.
        batches: The rows, in at least one table.
        content_name: What is exported, for error messages.
        is_feed: Whether a program reads the CSV file, so that plain ids such as `-aB3x` are not escaped.
        private: Whether only the file's owner may read it, because it holds user ids.
    """
    path = validate_list_path(path, content_name)
    with write_atomically(path, private=private) as temporary_path:
        if path.suffix.lower() == ".parquet":
            write_parquet(temporary_path, batches)
        else:
            write_csv(temporary_path, batches, is_feed)
    return [path]


def _validate_suffix(path: ExportPath, suffixes: tuple[str, ...], content_name: str) -> Path:
    if Path(path).suffix.lower() not in suffixes:
        raise DataError(
            f"Cannot write {content_name} to {path}. End the name in one of: {', '.join(suffixes)}."
        )
    return Path(path)


def _validate_list_type(list_type: str) -> None:
    if list_type not in ("similar", "recommend"):
        raise DataError(f"use cannot be {list_type!r}: choose similar or recommend.")


def _build_vector_table(model: Model, table_name: str, list_type: str) -> FloatArray:
    """Return the float32 rows to export. For recommend, popularity is one additional coordinate."""
    if table_name not in VECTOR_TABLES:
        raise DataError(f"There is no table {table_name!r}. Choose one of: {', '.join(VECTOR_TABLES)}.")
    if table_name == "input":
        return np.asarray(model.input_vectors, np.float32)
    if table_name == "context":
        return np.asarray(model.context_vectors, np.float32)
    _validate_list_type(list_type)
    space = model.retriever.get_space(list_type)
    if list_type == "similar":
        return space.keys if table_name == "keys" else space.queries
    vectors = space.keys if table_name == "keys" else normalize_rows(space.queries)
    base_scorer = model.rankers[list_type].vectors.base
    if not base_scorer.popularity:
        return vectors
    bias = model.retriever.get_tables(list_type).get_popularity_bias(base_scorer)
    return np.column_stack([vectors, bias if table_name == "keys" else np.ones_like(bias)])


def _iter_vector_batches(item_table: pa.Table, vectors: FloatArray, learned_count: int) -> Iterator[pa.Table]:
    """Yield validated tables with the columns item, label, source and vector."""
    width = vectors.shape[1]
    batch_row_count = max(1, PARQUET_BATCH_SIZE // width)
    for start in range(0, len(vectors), batch_row_count):
        batch_vectors = vectors[start : start + batch_row_count]
        is_inferred = np.arange(start, start + len(batch_vectors)) >= learned_count
        batch = item_table.slice(start, batch_row_count)
        batch = batch.append_column("source", pa.array(RESULT_SOURCES).take(is_inferred.view(np.int8)))
        batch = batch.append_column("vector", pa.FixedSizeListArray.from_arrays(batch_vectors.ravel(), width))
        schemas.validate_table("vectors", batch)
        yield batch


def _iter_neighbour_batches(
    model: Model, list_type: str, k: int, *, ranker: RankerConfig, filters: Filters | None, exact: bool
) -> Iterator[pa.Table]:
    """Yield validated tables of every item's neighbours, with their co-occurrence evidence."""
    retriever = model.retriever
    item_ids = retriever.item_table["item"].combine_chunks()
    labels = retriever.item_table["label"].combine_chunks()
    batch_query_count = max(1, LIST_BATCH_SIZE // max(k, _MIN_BATCH_LIST_LENGTH))
    with show_progress("Finding neighbours", len(item_ids)) as advance_progress:
        for start in range(0, len(item_ids), batch_query_count):
            batch_indices = np.arange(start, min(start + batch_query_count, len(item_ids)))
            queries = Queries(RaggedArray.from_singletons(batch_indices))
            entries = flatten_lists(
                retriever.rank_queries(list_type, queries, k, ranker=ranker, filters=filters, exact=exact)
            )
            query_item_indices = batch_indices[entries.query_indices]
            session_counts, lifts = lookup_pair_evidence(model, query_item_indices, entries.item_indices)
            sessions_together = pa.array(session_counts, mask=np.isnan(session_counts)).cast("int64")
            batch = pa.table(
                {
                    "item": item_ids.take(query_item_indices),
                    "label": labels.take(query_item_indices),
                    "rank": entries.ranks,
                    "neighbour": item_ids.take(entries.item_indices),
                    "neighbour_label": labels.take(entries.item_indices),
                    "score": entries.scores,
                    "source": entries.sources,
                    "sessions_together": sessions_together,
                    "lift": pa.array(lifts.astype(np.float32), mask=np.isnan(lifts)),
                }
            )
            schemas.validate_table("neighbours", batch)
            yield batch
            advance_progress(len(batch_indices))
