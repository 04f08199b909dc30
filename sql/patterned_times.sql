-- One row is one time string of `time_texts`, parsed with the strptime format $pattern.
-- `time` is in microseconds since 1970, or null if the string does not match. Row order is preserved.
select epoch_us(try_strptime(trim(time_text), $pattern)) as time from time_texts
