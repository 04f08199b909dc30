-- Returns no rows. Defines the macros that convert text columns in the `where` setting.
create temp macro is_blank(value) as
    lower(trim(value)) in ('', 'na', 'n/a', '#n/a', 'nan', 'null', 'none', '\n');

-- A comma is a decimal separator only where it cannot be a thousands separator.
create temp macro parse_number(value) as coalesce(
    try_cast(value as double),
    try_cast(regexp_replace(replace(value, chr(8722), '-'), '^( *-?\d+),(\d\d?|\d{4,}) *$', '\1.\2') as double)
);

-- For = and <>. Non-numeric text becomes NaN, which equals no numeric literal.
create temp macro to_number_or_nan(value) as
    if(is_blank(value), null, coalesce(parse_number(value), 'nan'::double));

-- For ordering and arithmetic. Non-numeric text raises an error that names the column.
create temp macro to_number(value, name) as if(is_blank(value), null, coalesce(parse_number(value), error(
    format('{0} holds ''{1}'', which is not a number. To drop such rows, compare try_cast({0} as double)', name, value)
)));

-- Whether a flag column, which holds a date or any form of true, is not set. Stored `where` settings may call it.
create temp macro is_unset(value) as
    coalesce(is_blank(value::varchar) or regexp_full_match(lower(trim(value::varchar)), '0(\.0*)?|f|false|n|no|nat'), true);
