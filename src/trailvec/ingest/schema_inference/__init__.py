"""Infer which column has each role in a log. The entry point is `inference.infer_log_schema`."""
