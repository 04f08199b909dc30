"""`trailvec serve`: a model's lists over HTTP. It imports neither Prefect nor DuckDB."""
