"""The stages of a run, from a log to a registered and published version. Nothing here imports Prefect.

`train`, `update` and `refresh` each build a `ReleaseCandidate` and pass it to `release.release_candidate`.
"""
