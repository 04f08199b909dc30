-- One row summarizes one day's rows inside the window, or one day's rows before it, from all shards' ledger.sql.
-- Rows with an invalid time and rows after the cutoff belong to no day.
select
    day,
    reason = $before_since as is_before_window,
    sum(row_count)::bigint as row_count,
    coalesce(sum(row_count) filter (reason in ($duplicate, $duplicate_id)), 0)::bigint as duplicate_count,
    min(first_time) as first_time,
    max(last_time) as last_time,
    (sum(fingerprint) % (1::hugeint << 64))::ubigint as fingerprint
from ledger
where reason not in ($unreadable_time, $implausible_time, $after_cutoff)
group by day, is_before_window
order by day
