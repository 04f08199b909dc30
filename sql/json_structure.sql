-- The only row describes a batch of JSON lines: `structure` has their keys and types, and `is_object` has
-- one element for each row of `lines`, which is true if the line is a valid JSON object.
with validated_lines as (
    select line, starts_with(ltrim(line), '{') and json_valid(line) as is_object from lines
)
select json_group_structure(if(is_object, line, '{}')::json) as structure, list(is_object) as is_object
from validated_lines
