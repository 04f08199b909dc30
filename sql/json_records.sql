-- One row is one JSON line of `lines`, parsed into a struct.
-- $structure is the result of json_structure.sql. Row order is preserved.
select json_transform(line::json, $structure) as record from lines
