-- One row is one user id, with a 64-bit key that is the same in every shard. Key 0 is reserved for anonymous users.
-- DuckDB hashes text eight bytes at a time; the shifted second copy keeps ids of one pattern from colliding.
select user_id, greatest(hash(user_id, '...' || user_id), 1) as user_key from user_ids
