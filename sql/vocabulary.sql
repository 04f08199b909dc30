-- One row is one item, in the order of its id, with its event count and whether $min_count drops it.
-- `item_ids` has a row for each logged id. Ids that are variants of one item share a canonical_index.
select
    canonical_index,
    sum(event_count)::bigint as total_count,
    total_count < $min_count as is_rare
from item_ids
group by canonical_index
order by canonical_index
