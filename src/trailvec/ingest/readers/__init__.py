"""Readers for files, URLs, databases and data frames. The entry point is `log_reader.open_log`."""
