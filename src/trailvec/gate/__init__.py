"""Checks that decide whether a candidate version may replace the champion.

`decision.evaluate_gate` is the entry point. Each check compares a measurement with a limit from `thresholds`
and returns `results.CheckResult` records, which `messages` renders as text.
"""
