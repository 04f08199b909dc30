"""Convert a log's rows to events with a fixed schema and stage them on disk. Start at `staging`."""
