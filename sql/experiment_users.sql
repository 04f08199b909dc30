-- One row is one exposed user, in order of exposure, with behaviour before the first impression and outcomes after it.
-- `impressions` and `events` are the used rows of experiment_impressions.sql and experiment_events.sql.
with exposures as materialized (
    select
        user,
        min(time) as exposure_time,
        arg_min(is_treated, time * 2 + is_treated::int) as is_treated,
        min(is_treated) != max(is_treated) as has_both_variants
    from impressions
    group by user
),

exposed_events as not materialized (
    select
        events.*,
        time > exposure_time as is_after,
        -- An event that has only the date of the exposure may have followed it, so it is neither before nor after.
        time + if(is_date_only, 86400000000, 1) <= exposure_time as is_before
    from events join exposures using (user)
),

activity as (
    select user, count(*) filter (is_before) as prior_event_count from exposed_events group by user
),

numbered_purchases as (
    select
        *,
        duplicate_key is null
        or row_number() over (partition by user, duplicate_key order by time, revenue) = 1 as is_original
    from exposed_events
    where is_purchase
),

purchase_totals as (
    select
        user,
        count(*) filter (not is_original) as duplicate_count,
        count(*) filter (is_original and is_before) as prior_purchase_count,
        sum(revenue order by time, revenue) filter (is_original and is_before) as prior_revenue,
        list({'time': time, 'revenue': revenue} order by time, revenue) filter (is_original and is_after) as purchases
    from numbered_purchases
    group by user
),

clickers as (
    select distinct impressions.user
    from impressions
    join exposed_events on
        impressions.user = exposed_events.user
        and impressions.item = exposed_events.item
        and exposed_events.time - impressions.time between 1 and $click_window
    where is_after
)

select
    exposure_time,
    is_treated,
    has_both_variants,
    activity.user is not null as is_in_log,
    clickers.user is not null as has_clicked,
    coalesce(prior_event_count, 0) as prior_event_count,
    coalesce(prior_purchase_count, 0) as prior_purchase_count,
    coalesce(prior_revenue, 0) as prior_revenue,
    coalesce(duplicate_count, 0) as duplicate_count,
    coalesce(purchases, []) as purchases
from exposures
left join activity on exposures.user = activity.user
left join purchase_totals on exposures.user = purchase_totals.user
left join clickers on exposures.user = clickers.user
order by exposure_time, exposures.user
