"""Write the user id behind each user index of a corpus, which itself holds no ids."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from trailvec import sql
from trailvec.data.ragged import IntArray
from trailvec.ingest.sessionization.shards import Shard
from trailvec.utils.filesystem import write_atomically


def write_user_ids(
    connection: sql.DuckDBConnection, user_keys: IntArray, shards: Sequence[Shard], path: Path
) -> None:
    """Write a Parquet file, readable only by its owner, with the columns user and user_id.

    Args:
        connection: Runs sql/user_ids.sql.
        user_keys: The user key of each session of the corpus, in order, or 0; shape (session_count,).
        shards: All shards of the log.
        path: The file to write.
    """
    # Like `Corpus.users`, pc.unique numbers values in order of first appearance.
    distinct_keys = pc.unique(pa.array(user_keys[user_keys != 0]))
    user_indices = {"user_key": distinct_keys, "user_index": np.arange(len(distinct_keys), dtype=np.int32)}
    user_batches = (batch for shard in shards for batch in shard.read_users().to_batches())
    tables = {
        "user_indices": pa.table(user_indices),
        "shard_users": sql.BatchStream(shards[0].read_users().schema, user_batches),
    }
    user_ids = sql.run_query(connection, "user_ids", tables)
    with write_atomically(path, private=True) as temporary_path:
        pq.write_table(user_ids, temporary_path)
