-- One row is one row of `chunk`, which events.sql has normalized. Its status is 'used', or the first reason to drop it.
-- Ids become 64-bit hashes, and times are in microseconds. $reason_names has the name of each reason code, from 0.
with named_rows as (
    select * replace (list_extract($reason_names::varchar[], reason + 1) as reason) from chunk
)

select
    case
        -- A purchase without an item, such as an order's total, still has revenue.
        when reason not in ('kept', 'no_item') then reason
        when user is null then 'no_user'
        when time >= $end_time::bigint then 'after_end'
        when revenue < 0 and $drop_cancellations then 'cancellation'
        else 'used'
    end as status,
    hash(user) as user,
    hash(coalesce(item, '')) as item,
    time,
    is_date_only,
    -- In a log without event types, only the amount tells a purchase from a view.
    has_purchase_type and (revenue != 0 or not $needs_amount) as is_purchase,
    revenue,
    -- Equal keys are one purchase that was logged twice. Equal rows with only a date are no evidence of that.
    case
        when not $drop_duplicates then null
        when event_id is not null then hash(event_id, item)
        when not is_date_only then content_hash
    end as duplicate_key
from named_rows
