-- One row is either a usable row of `shard` with its position in session order, counted from 1, or a dropped row
-- with its reason and position 0. A duplicate, a repeat or a bot's row appears once in each form.
-- Ids are integer codes within the shard. row_index breaks ties between events of the same time.
-- Reason codes are parameters, from DROP_REASON_CODES. Times and gaps are in microseconds.

-- The window's reasons take precedence over those of events.sql, except for an invalid time.
with windowed_rows as not materialized (
    select * replace (
        case
            when reason in ($unreadable_time, $implausible_time) then reason
            when time >= $cutoff then $after_cutoff
            when not day between $first_day and $last_day then $implausible_time
            when time < $since then $before_since
            when list_contains($excluded_days::int[], day) then $left_out_day
            else reason
        end::utinyint as reason
    )
    from shard
),

-- The event id alone is no key: an event may list several items, and some loggers number each device's events anew.
event_id_duplicates as materialized (
    select row_index
    from windowed_rows
    where $drop_duplicates and reason = $kept and event_id in (
        select event_id from shard where event_id is not null group by event_id having count(*) > 1
    )
    qualify rank() over (
        partition by event_id, session, if(session is null, user, null), item, event_type_code
        order by time, row_location
    ) > 1
),

usable_rows as not materialized (
    from windowed_rows
    where reason = $kept and (event_id is null or row_index not in (from event_id_duplicates))
),

-- An anonymous row belongs to its session's user, if the session has exactly one.
session_users as (
    select session, if(min(user) = max(user), min(user), null) as only_user
    from usable_rows
    where user is not null and session in (select session from shard where user is null and session is not null)
    group by session
),

-- A partition is one user's rows under one session id, or under none. Gaps split a partition into sessions.
-- Rows without a session id get a negative code for each user, which keeps the first sort key selective and so fast.
partitioned_rows as (
    select row_index, time, coalesce(session, -1 - user) as session, coalesce(user, only_user, -1) as user
    from usable_rows left join session_users using (session)
),

-- `gap` is null in a partition's first row. A null maximum gap never splits a partition.
ordered_rows as materialized (
    select
        row_index,
        session,
        user,
        row_number() over events::int as position,
        if(session = lag(session) over events and user = lag(user) over events, time - lag(time) over events, null)
            as gap,
        coalesce(gap > if(session < 0, $max_gap::bigint, $max_gap_with_session_id::bigint), gap is null)
            as starts_session
    from partitioned_rows
    window events as (order by session, user, time, row_index)
),

-- Equal rows are duplicates only if their time includes a time of day.
content_duplicates as materialized (
    select row_index
    from usable_rows
    where $drop_duplicates and $has_times and not list_contains($date_only_days::int[], day) and content_hash in (
        select content_hash from shard where row_index in (select row_index from ordered_rows where gap = 0)
    )
    qualify row_number() over (
        partition by content_hash, user, session, time, item, event_type_code order by row_index
    ) > 1
),

-- A cheap prefilter: a partition of more than bot_threshold rows contains two multiples of half that threshold.
long_partitions as (
    select session, user
    from ordered_rows
    where $has_times and $bot_threshold > 0 and position % greatest($bot_threshold // 2, 1) = 0
    group by all
    having count(*) > 1
),

long_partition_rows as (
    select row_index, gap, sum(starts_session::int) over (order by position) as session_number
    from ordered_rows semi join long_partitions using (session, user)
),

-- Distinct times are counted, since a wholesale basket has many items but few times.
bot_rows as (
    select row_index
    from long_partition_rows
    qualify count(*) filter (gap is distinct from 0) over (partition by session_number) > $bot_threshold
),

repeated_rows as (
    select row_index
    from ordered_rows join shard using (row_index)
    where $drop_repeats and row_index not in (from content_duplicates)
    qualify not starts_session and (item, event_type_code) = lag((item, event_type_code)) over (order by position)
),

session_level_reasons as (
    select row_index, $duplicate as reason from content_duplicates
    union all select row_index, $bot from bot_rows
    union all select row_index, $repeat from repeated_rows
),

-- If several reasons apply to a row, the lowest code counts.
dropped_rows as (
    select row_index, reason from windowed_rows where reason <> $kept
    union all select row_index, $duplicate_id from event_id_duplicates
    union all select row_index, min(reason) from session_level_reasons group by row_index
)

select row_index, $kept::utinyint as reason, position, starts_session, user from ordered_rows
union all
select row_index, reason::utinyint, 0, false, -1 from dropped_rows
