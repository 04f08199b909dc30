-- One row summarizes a shard's rows that share a day, an event type and a drop reason.
-- The fingerprint is a sum modulo 2^64, so it depends neither on row order nor on how rows are sharded.
with totals as (
    select
        day,
        event_type_code,
        reason,
        count(*) as row_count,
        min(time) as first_time,
        max(time) as last_time,
        (sum(content_hash >> 8) % (1::hugeint << 64))::ubigint as fingerprint
    from shard
    group by all
)

select
    * exclude (event_type_code),
    list_extract($event_type_names::varchar[], event_type_code + 1) as event_type
from totals
