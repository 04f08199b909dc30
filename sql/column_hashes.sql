-- One row is one row of `other_columns`, with each value replaced by its 64-bit hash. Row order is preserved.
select hash(columns(*)) from other_columns
