"""For the tuner's child processes: importing this gives them the stand-in for a GPU, and PyTorch on the CPU."""

import os
import sys

from tests.devices.fake_gpu import fake_gpu
from toolkit.tuning import peer

block = fake_gpu(1, os.environ.get("STAND_IN_CARD", "sm_80"))
block.__enter__().defers_faults = True
if os.environ.get("STAND_IN_PEER"):
    peer.DEVICE = "cpu"
else:
    sys.modules["torch"] = None
