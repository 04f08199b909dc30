-- One row is the log's row count for one event type and one drop reason, summed over all shards' ledger.sql.
select event_type, reason, sum(row_count)::bigint as row_count from ledger group by all
