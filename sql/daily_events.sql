-- One row is the corpus's event count for one day and one event type.
select day, event_type_code, count(*) as event_count
from events
group by all
order by day, event_type_code
