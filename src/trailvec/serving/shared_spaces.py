"""Share a model's derived embedding spaces among worker processes, as memory-mapped files."""

import hashlib
import shutil
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
from filelock import FileLock

from trailvec.errors import StoreError
from trailvec.model import Model
from trailvec.model.persistence import MANIFEST_FILE
from trailvec.ranking.search.spaces import EmbeddingSpace
from trailvec.utils.filesystem import write_atomically
from trailvec.utils.store import list_newest_first


def map_shared_spaces(model: Model, model_directory: Path, cache_directory: Path) -> None:
    """Make a model map one shared copy of each space that it derives, and delete older models' copies.

    Args:
        model: A newly opened model, which has not derived any space yet.
        model_directory: The directory that it was opened from.
        cache_directory: A directory that all workers use.
    """
    manifest_digest = hashlib.sha256((model_directory / MANIFEST_FILE).read_bytes()).hexdigest()
    spaces_directory = cache_directory / manifest_digest[:16]
    distinct_tables = dict.fromkeys(map(model.retriever.get_tables, model.rankers))
    for index, tables in enumerate(distinct_tables):
        if tables.space_factory:
            tables.space_factory = partial(_load_space, tables.space_factory, spaces_directory / str(index))
    # A worker that still maps a deleted file can read it until it unmaps it.
    for directory in list_newest_first(cache_directory)[1:]:
        if directory != spaces_directory:
            shutil.rmtree(directory, ignore_errors=True)


def _load_space(build_space: Callable[[str], EmbeddingSpace], directory: Path, score: str) -> EmbeddingSpace:
    """Return a score's space, mapped from directory. The first worker that needs it builds and writes it."""
    score_directory = directory / score
    with suppress(OSError, StoreError), FileLock(directory / f"{score}.lock"):
        if not score_directory.exists():
            space = build_space(score)
            if not (space.keys.flags.writeable or space.queries.flags.writeable):
                return space  # It already maps the model's own files.
            with write_atomically(score_directory) as temporary_directory:
                temporary_directory.mkdir()
                np.save(temporary_directory / "keys.npy", space.keys)
                if space.queries is not space.keys:
                    np.save(temporary_directory / "queries.npy", space.queries)
        arrays = {file.stem: np.load(file, mmap_mode="r") for file in score_directory.iterdir()}
        return EmbeddingSpace(arrays.get("queries", arrays["keys"]), arrays["keys"])
    return build_space(score)  # If the disk is full, the worker uses a private copy.
