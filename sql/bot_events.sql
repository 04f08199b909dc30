-- One row is the corpus index of an event that is dropped because its actor inflates an item's count.
-- An actor is a user or a single session. `suspects` has the suspected (actor, item) pairs with their thresholds,
-- and `events` has every event of the sessions that contain such a pair. Thresholds are event counts.
with marked_events as (
    select *, row_number() over (partition by actor, item, event_type, day order by event_index) > 1 as is_repeat
    from events
),

-- Returning to an item on another day is normal, so only the events after each day's first count.
inflated_items as (
    select actor, item
    from events join suspects using (actor, item)
    group by actor, item, min_count
    having 1 + count(*) - count(distinct day) >= min_count
),

inflated_events as (
    from marked_events semi join inflated_items using (actor, item)
),

-- A link pairs an event of the inflated item with an event of another item in its session, in any order.
session_links as (
    select actor, item, session, min(day) as day, least(count(*), session_length - count(*)) as link_count
    from inflated_events
    group by actor, item, session, session_length
),

-- Some loggers keep one session id for weeks.
session_days as (
    select session, count(distinct day) as day_count from events group by session
),

daily_links as (
    select *, sum(link_count) over (partition by actor, item, day) / day_count as links_per_day
    from session_links join session_days using (session)
),

-- A flood also links the inflated item to other items. A burst is a flood that does so faster than any human.
flood_sessions as (
    select actor, item, session, links_per_day >= $extreme_count as is_burst
    from daily_links
    qualify sum(link_count) over (partition by actor, item) >= $heavy_count
),

-- Buyers reload pages and retry checkouts, so a rarer event type, such as purchase, must be excessive by itself.
inflated_event_types as (
    select actor, item, event_type
    from inflated_events
    group by actor, item, event_type
    having event_type = $most_common_event_type or 1 + count(*) filter (is_repeat) >= if(
        (actor, item) in (select (actor, item) from flood_sessions), $heavy_count, $extreme_count
    )
),

flood_event_types as (
    select distinct session, event_type from flood_sessions join inflated_event_types using (actor, item)
)

-- An inflated item keeps one event a day of each inflated type, a flood no event of those types, and a burst none.
select event_index from marked_events semi join inflated_event_types using (actor, item, event_type) where is_repeat
union select event_index from events semi join flood_event_types using (session, event_type)
union select event_index from events where session in (select session from flood_sessions where is_burst)
