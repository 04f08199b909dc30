"""Split each shard's events into sessions (`shards`), and merge all shards into one corpus (`merging`)."""
