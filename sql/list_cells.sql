-- One row is one text cell of `cells`, parsed into a list. Row order is preserved.
-- A bracketed cell is read as JSON, as a NumPy array, or as Python, Spark or PostgreSQL print a list.
-- Any other cell is split at $separator, or is a list of one element if $separator is empty.
select
    coalesce(
        case when regexp_matches(cell, '(?s)^\s*[\[({].*[\])}]\s*$') then coalesce(
            try_cast(try_cast(cell as json) as varchar[]),
            case when regexp_full_match(cell, '\[[-+\d.e\s]*\]') then regexp_extract_all(cell, '[-+\d.e]+') end,
            try_cast('[' || regexp_replace(rtrim(trim(cell)[2:-2], ','), '''\s+''', ''',''', 'g') || ']' as varchar[])
        ) end,
        case when $separator <> '' then list_transform(string_split(trim(cell), $separator), lambda part: trim(part)) end,
        [cell]
    ) as items
from cells
