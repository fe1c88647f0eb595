"""For suites that need something of the machine, and must not go unrun unnoticed."""

import os
import warnings

import pytest


def require(is_met, reason):
    """Skips with a warning in pytest's summary. Under CI=true, it fails instead."""
    if is_met:
        return
    if os.environ.get("CI") == "true":
        pytest.fail(f"CI must run this suite. {reason}", pytrace=False)
    warnings.warn(f"A WHOLE SUITE DID NOT RUN. {reason}", stacklevel=2)
    pytest.skip(reason, allow_module_level=True)
