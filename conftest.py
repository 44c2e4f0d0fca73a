import pytest


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    """With `-n`, a file stays on one worker: a notebook's cells share a kernel, and a file's tests share compilations."""
    from xdist.scheduler import LoadFileScheduling

    return LoadFileScheduling(config, log)
