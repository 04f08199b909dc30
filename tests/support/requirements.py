"""Skipping of tests whose external requirement is missing."""

import os

import pytest


def skip_or_fail(reason):
    """Skip the current test, or fail it if TRAILVEC_TEST_EVERYTHING is set."""
    if os.environ.get("TRAILVEC_TEST_EVERYTHING"):
        pytest.fail(reason)
    pytest.skip(reason)
