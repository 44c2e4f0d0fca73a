"""pytest runs these notebooks under nbval, and compares their outputs with the committed ones."""

import os
from pathlib import Path

HERE = Path(__file__).parent


def pytest_configure(config):
    config.option.nbval = True
    config.option.nbval_current_env = True
    config.option.nbval_sanitize_with = str(HERE / "sanitize.cfg")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(HERE.parent), os.environ.get("PYTHONPATH")]))
