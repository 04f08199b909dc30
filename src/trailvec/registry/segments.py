"""An update's snapshot as compressed daily segments, which it shares with other updates.

A segment holds the sessions that start on one UTC day, with item ids in place of vocabulary rows, and is
named by its hash. It therefore stays the same while the vocabulary grows and the window moves.
"""

import hashlib
import json
import zipfile
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from trailvec.data.corpus import CORPUS_DTYPES, Corpus
from trailvec.data.memory import release_mapped_pages
from trailvec.data.ragged import find_indices
from trailvec.data.time_units import MICROSECONDS_PER_DAY
from trailvec.utils.filesystem import write_atomically

SEGMENT_DIRECTORY = "segments"
"""The directory of all segments, beside the snapshots' directories."""
INDEX_FILE = "segments.txt"
"""In a segmented snapshot's directory: the file names of its segments, in order."""
ARCHIVE_FILE = "corpus.zip"
"""In a segmented snapshot's directory: the corpus's files, without the data that the segments hold."""


def is_segmented(snapshot_directory: Path) -> bool:
    """Return whether snapshot_directory holds an index of segments, rather than a complete corpus."""
    return (snapshot_directory / INDEX_FILE).exists()


def list_segments(snapshot_directory: Path) -> list[Path]:
    """Return the paths of a segmented snapshot's segments, in order."""
    names = (snapshot_directory / INDEX_FILE).read_text(encoding="latin-1").split()
    return [snapshot_directory.with_name(SEGMENT_DIRECTORY) / Path(name).name for name in names]


def write_segmented(corpus_directory: Path, snapshot_directory: Path) -> None:
    """Store a timed corpus as `snapshot_directory`, adding the segments that are missing or corrupt."""
    corpus = Corpus.open(corpus_directory)
    names = []
    for content in _encode_segments(corpus):
        path = (
            snapshot_directory.with_name(SEGMENT_DIRECTORY) / f"{hashlib.sha256(content).hexdigest()}.parquet"
        )
        if not path.exists() or path.read_bytes() != content:
            with write_atomically(path, private=True) as temporary_path:
                temporary_path.write_bytes(content)
        names.append(path.name)
    segmented_arrays = {
        "tokens.npy": corpus.tokens,
        "offsets.npy": corpus.offsets[1:],
        "times.npy": corpus.times,
        "kinds.npy": corpus.kinds,
    }
    with write_atomically(snapshot_directory) as temporary_directory:
        temporary_directory.mkdir()
        (temporary_directory / INDEX_FILE).write_text("\n".join(names))
        with zipfile.ZipFile(temporary_directory / ARCHIVE_FILE, "w", zipfile.ZIP_DEFLATED) as archive:
            for path in sorted(corpus_directory.iterdir()):
                # An array's header is stored, so that no other version of NumPy can change the digest.
                array = segmented_arrays.get(path.name)
                byte_count = path.stat().st_size - (0 if array is None else array.nbytes)
                with path.open("rb") as file:
                    archive.writestr(path.name, file.read(byte_count))


def restore_corpus(snapshot_directory: Path, output_directory: Path) -> None:
    """Write the corpus files from which a segmented snapshot was made, byte for byte."""
    with zipfile.ZipFile(snapshot_directory / ARCHIVE_FILE) as archive:
        archive.extractall(output_directory)
    items = pq.read_table(output_directory / "vocabulary.parquet")["item"]
    event_type_names = pa.array(json.loads((output_directory / "kinds.json").read_bytes()), pa.string())
    event_count = 0
    for path in list_segments(snapshot_directory):
        segment = pq.ParquetFile(path).read()
        arrays = {
            "tokens": find_indices(segment["item"], items),
            "offsets": event_count + 1 + np.flatnonzero(segment["ends_session"].to_numpy()),
            "times": segment["time"].to_numpy(),
        }
        if "kind" in segment.column_names:
            arrays["kinds"] = find_indices(segment["kind"], event_type_names)
        for name, array in arrays.items():
            with (output_directory / f"{name}.npy").open("ab") as file:
                file.write(array.astype(CORPUS_DTYPES[name]).data)
        event_count += len(segment)


def _encode_segments(corpus: Corpus) -> Iterator[bytes]:
    """Yield a Parquet file's bytes for each day on which sessions start."""
    assert corpus.times is not None
    day_starts = np.flatnonzero(np.diff(corpus.get_start_times() // MICROSECONDS_PER_DAY)) + 1
    for first_session, stop_session in pairwise([0, *day_starts, corpus.session_count]):
        start, stop = corpus.offsets[first_session], corpus.offsets[stop_session]
        ends_session = np.zeros(stop - start, bool)
        ends_session[corpus.offsets[first_session + 1 : stop_session + 1] - start - 1] = True
        columns = {
            "item": corpus.vocabulary["item"].take(corpus.tokens[start:stop]),
            "time": corpus.times[start:stop],
            "ends_session": ends_session,
        }
        if corpus.kinds is not None:
            columns["kind"] = pa.array(corpus.event_type_names).take(corpus.kinds[start:stop])
        buffer = pa.BufferOutputStream()
        pq.write_table(
            pa.table(columns),
            buffer,
            compression="zstd",
            use_dictionary=["item", "kind"],
            column_encoding={"time": "DELTA_BINARY_PACKED"},
        )
        release_mapped_pages()
        yield buffer.getvalue().to_pybytes()
