from collections import Counter, defaultdict

import pytest


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    """With `-n`, a file stays on one worker: a notebook's cells share a kernel, and tests share compilations."""
    from xdist.scheduler import LoadFileScheduling

    return LoadFileScheduling(config, log)


def pytest_addoption(parser):
    parser.addoption("--whole-sweeps", action="store_true", help="run every combination of the slow kernel sweeps")


def pytest_collection_modifyitems(config, items):
    """Each case of a slow sweep compiles its own CUDA kernels, and all of them together take over an hour.

    So by default a sweep runs just enough cases to use every value of every parameter. On `cpu` it runs whole.
    """
    if config.getoption("--whole-sweeps"):
        return
    sweeps = defaultdict(list)
    for item in items:
        if item.get_closest_marker("slow") and hasattr(item, "callspec") and item.path.parent.name == "ops":
            sweeps[item.function, item.callspec.params.get("device")].append(item)
    left_out = {item for (_, device), cases in sweeps.items() if device != "cpu" for item in _redundant(cases)}
    config.hook.pytest_deselected(items=[item for item in items if item in left_out])
    items[:] = [item for item in items if item not in left_out]


def _redundant(cases):
    """What is left after taking, again and again, the case whose values have been used least."""
    values = {case: [(name, repr(value)) for name, value in case.callspec.params.items()] for case in cases}
    uses = Counter()
    while unseen := [case for case in values if not all(uses[each] for each in values[case])]:
        uses.update(values.pop(min(unseen, key=lambda case: sum(uses[each] for each in values[case]))))
    return values
