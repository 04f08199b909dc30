-- One row is one item that was logged with several labels, with its most frequent non-null label.
-- Ties go to the label that sorts first.
with label_counts as (
    select id_index, label, sum(event_count)::bigint as event_count from entries group by all
)

select id_index, arg_min(label, (-event_count, label)) as label
from label_counts
group by id_index
order by id_index
