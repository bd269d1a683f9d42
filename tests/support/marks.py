"""Leaves some of a test's cases to `make test-all`."""

import pytest


def slow(*values, **more):
    return pytest.param(*values, marks=pytest.mark.slow, **more)
