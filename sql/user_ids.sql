-- One row is one user of the corpus: its index in Corpus.users, and its id. A user may occur in several shards.
select distinct user_indices.user_index as user, shard_users.user_id
from user_indices join shard_users using (user_key)
order by user
