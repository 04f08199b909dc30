-- One row is the index of one session, in the corpus's order, which depends on nothing but the sessions' content.
-- `events` packs a session's (time, item index) pairs with every bit inverted. Descending byte order thus compares
-- sessions pair by pair in ascending order, and puts a session that has ended after one that continues, as if its next
-- event came much later. An earlier cutoff therefore leaves the order of earlier sessions unchanged.
select session_index
from sessions
order by start_time, events desc, event_type_hash, user_key
