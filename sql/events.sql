-- One row is one row of `chunk`, in the same order, with the first drop reason that applies to that row alone.
-- sessions.sql adds the reasons that depend on other rows. Reason codes are parameters, from DROP_REASON_CODES.
select
    case
        when time is null then $unreadable_time
        when time < $min_time or time > $max_time then $implausible_time
        when not passes_where then $where
        when not is_interest then $event_type
        when is_negative_feedback then $negative_feedback
        when is_cancellation then $cancellation
        when item is null then $no_item
        when user is null and session is null then $no_user
        else $kept
    end::utinyint as reason,
    -- All rows of a session id get one bucket, so that one shard sees every user who shares that id.
    (
        case
            when session is not null then hash(session)
            when user is not null then hash(user)
            else hash(row_location)
        end & ($bucket_count::ubigint - 1)
    )::usmallint as bucket,
    hash(user, session, item, if($has_times, time, 0), event_type, other_columns_hash) as content_hash
from chunk
