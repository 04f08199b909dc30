-- One row is one view in a Diginetica log. Its time is the date plus the milliseconds since the session started.
select
    *,
    try(eventdate::date + to_milliseconds(timeframe::bigint)) as "eventdate + timeframe"
from log
