-- One row is one list of key-value structs from `cells`, serialized as a JSON object. Row order is preserved.
select '{' || array_to_string(
    list_transform(cell, lambda pair: to_json(pair.key::varchar) || ':' || coalesce(to_json(pair.value), 'null')), ','
) || '}' as cell
from cells
