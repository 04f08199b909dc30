"""A/B tests: assign users to variants, log their impressions, and compare their outcomes.

`definition` is the record that `pipeline.experiments` stores, and `impressions` writes what the server
listed. `inputs` reads impressions and the behaviour log, `analysis` joins them, `statistics` computes the
intervals, and `tracking` stores the `results` in MLflow.
"""
