-- One row is one listed item of `chunk`, or one empty list, which also exposes its user.
-- Its status is 'used', or the first reason to drop it. Ids become 64-bit hashes, and times are in microseconds.
with lists as (
    select
        case
            when $experiment::varchar is not null and experiment is distinct from $experiment::varchar
                then 'other_experiment'
            when time is null then 'unreadable_time'
            when time >= $cutoff::bigint then 'after_cutoff'
            when user is null then 'no_user'
            when lower(trim(variant)) in ('control', 'treatment') then 'used'
            when variant is null then 'no_variant'
            else 'unknown_variant'
        end as status,
        hash(user) as user,
        lower(trim(variant)) = 'treatment' as is_treated,
        time,
        if(len(items) > 0, items, [null]) as items
    from chunk
)

select status, user, is_treated, time, hash(unnest(items)) as item
from lists
