import os
import sys

import pytest

# The tests start our commands about a thousand times. Without cached bytecode, each start would compile the library.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport():
    _fail_if_skipped((yield).get_result())


@pytest.hookimpl(hookwrapper=True)
def pytest_make_collect_report():
    _fail_if_skipped((yield).get_result())


def _fail_if_skipped(report):
    """A skipped test hides a gap, so it fails the run."""
    if report.skipped:
        report.outcome = "failed"
        report.longrepr = f"skipping is not allowed: {report.longrepr}"
