import pytest

import harness


@pytest.fixture(scope="module")
def guest(request):
    """A booted guest, shared by a module's tests. The module's RELEASE, EXTRA_PACKAGES and LOADER choose its image."""
    loader = getattr(request.module, "LOADER", harness.loaders.GRUB)
    release = loader.release or getattr(request.module, "RELEASE", harness.DEFAULT_RELEASE)
    with harness.boot(release, getattr(request.module, "EXTRA_PACKAGES", ()), loader) as booted:
        yield booted


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item):
    report = (yield).get_result()
    booted = getattr(item, "funcargs", {}).get("guest")
    if report.failed and report.when != "teardown" and booted:
        report.sections.append(("guest console", booted.console_tail()))
