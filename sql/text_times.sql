-- One row is one time string of `time_texts`, parsed without a format. Row order is preserved.
-- A number gives `integer_part` and `fractional_part`. A date gives `local_time` in microseconds since 1970,
-- and `utc_offset` in microseconds if the string states an offset or a time zone.
-- $date_order is 'day-first' or 'month-first'. With any other value, an ambiguous date gives null.
with lowercased as (
    select lower(trim(translate(time_text, chr(160) || chr(8239), '  '))) as time_text from time_texts
),
-- Remove the wrappers and suffixes of .NET, pandas, MongoDB, JavaScript and Go.
unwrapped as (
    select time_text
        .regexp_replace('^\\?/date\((-?\d+)([+-]\d{4})?\)\\?/$', '\1')
        .regexp_replace('^(?:timestamp|isodate)\([''"]([^''"]*)[''"].*\)$', '\1')
        .regexp_replace('([+-]\d\d:?\d\d) (\(.*\)|[a-z]{3,5}|[+-]\d+)( m=\S+)?$', '\1')
        as time_text
    from lowercased
),
-- Rewrite ctime and compact ISO 8601 strings into a format that `tokenized` matches.
standardized as (
    select time_text
        .regexp_replace('^([a-z]{3},? +[a-z]{3} +\d\d?) (\d\d?:[\d:.]+(?: [ap]m)?)( \S+)? (\d{4})$', '\1 \4 \2\3')
        .regexp_replace('^((?:19|20)\d\d)(\d\d)(\d\d)(?:t?(\d\d)(\d\d)(\d\d)?(z|[+-]\d{4})?)?$', '\1-\2-\3 \4:\5:\6\7')
        as time_text
    from unwrapped
),
tokenized as (
    select
        case when regexp_full_match(time_text, '-?\d+([.,]\d+)?') then replace(time_text, ',', '.') end as number,
        unnest(regexp_extract(
            time_text,
            '^(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? +)?'
            || '(\d{1,4}|[a-z]{3,9})(?:st|nd|rd|th)?[-/. ]+(\d\d?|[a-z]{3,9})(?:st|nd|rd|th)?[-/., ]+(\d{1,4})'
            || '(?: ::|(?:t|,? +|:| at )(\d\d?)[:.](\d\d)(?:[:.](\d\d(?:[.,]\d+)?)?)? *(?:([ap])\.?m\.?)?)?'
            || ' *(z|utc|gmt|[ecmp]dt|[emp]st|[cew]es?t|jst|kst|msk)?(?:([+-])(\d\d?):?(\d\d)?)?(?: utc|\[.*\])?$',
            [
                'field_1', 'field_2', 'field_3', 'hour', 'minute', 'second', 'meridiem',
                'zone_name', 'sign', 'offset_hours', 'offset_minutes'
            ]
        ))
    from standardized
),
-- `parts` is the year, month and day. A field is a month name if it sorts at or after the letter a.
date_parts as (
    select
        *,
        case
            when length(field_1) = 4 and field_1 < 'a' then [field_1, field_2, field_3]
            when field_1 >= 'a' then [field_3, field_1, field_2]
            when field_2 >= 'a' or $date_order = 'day-first' or field_1 = field_2 then [field_3, field_2, field_1]
            when $date_order = 'month-first' then [field_3, field_1, field_2]
        end as parts
    from tokenized
)
select
    try_cast(split_part(number, '.', 1) as bigint) as integer_part,
    try_cast('0.' || split_part(number, '.', 2) as double) as fractional_part,
    epoch_us(try(make_timestamp(
        case length(parts[1]) when 4 then 0 when 2 then if(parts[1] < '69', 2000, 1900) end + parts[1]::int,
        coalesce(
            list_position(string_split('jan feb mar apr may jun jul aug sep oct nov dec', ' '), parts[2][:3]),
            try_cast(parts[2] as int)
        ),
        parts[3]::int,
        case meridiem when '' then ('0' || hour)::int else hour::int % 12 + if(meridiem = 'p', 12, 0) end,
        ('0' || minute)::int,
        ('0' || replace(second, ',', '.'))::double
    ))) as local_time,
    case
        when sign <> '' then (sign || '60000000')::bigint * (offset_hours::int * 60 + ('0' || offset_minutes)::int)
        -- Ambiguous abbreviations, such as CST and IST, are not parsed.
        when zone_name <> '' then 3600000000 * coalesce(map {
            'est': -5, 'edt': -4, 'cdt': -5, 'mst': -7, 'mdt': -6, 'pst': -8, 'pdt': -7, 'west': 1,
            'cet': 1, 'cest': 2, 'eet': 2, 'eest': 3, 'msk': 3, 'jst': 9, 'kst': 9
        }[zone_name], 0)
    end as utc_offset
from date_parts
