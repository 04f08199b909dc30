-- One row is one item of an event in Google Analytics 4's BigQuery export, or an event that has no items.
-- The preset takes the device as the user: user_id is set only after a login, which would split that session.
select
    * exclude (items, event_params),
    list_filter(event_params, lambda param: param.key = 'ga_session_id')[1].value.int_value as ga_session_id,
    event_params,
    unnest(if(len(items) > 0, items, [null]), max_depth := 2)
from log
