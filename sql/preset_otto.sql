-- One row is one event of an OTTO user, or a user who has no events. The file's `session` column is the user id.
select * exclude (events), unnest(if(len(events) > 0, events, [null]), max_depth := 2) from log
