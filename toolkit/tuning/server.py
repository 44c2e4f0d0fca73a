"""What the tuner asks of its child process, which owns the GPU."""

from __future__ import annotations

import contextlib
import functools
import platform
from collections.abc import Callable
from importlib import metadata
from typing import Any

from toolkit.core import rankings
from toolkit.core.variants import Sample, families, find_family, resolve
from toolkit.devices import get_device
from toolkit.tuning import peer
from toolkit.tuning.choosing import load_families


def _versions() -> list[str]:
    from cuda.bindings import driver, nvjitlink

    found = [f"Python {platform.python_version()}"]
    for package in "numba-mesh-toolkit", "numba", "numba-cuda", "torch":
        with contextlib.suppress(metadata.PackageNotFoundError):
            found.append(f"{package} {metadata.version(package)}")
    version = driver.cuDriverGetVersion()[1]
    return [
        *found,
        "compiler for CUDA {}.{}".format(*nvjitlink.version()),
        f"driver for CUDA {version // 1000}.{version % 1000 // 10}",
    ]


def describe_gpu(device: Any) -> str:
    """What a report of times should begin with."""
    card = f"{device.card} ({device.target.architecture}, {device.target.multiprocessors} multiprocessors)"
    return f"{card}\n{', '.join(_versions())}"


class Server:
    """Its public methods are the requests."""

    def __init__(self, announce: Callable[[str, bool], None]) -> None:
        self._announce = announce
        self._device: Any = get_device("cuda")
        self._samples: dict[str, list[Sample]] = {}
        load_families()

    @functools.cached_property
    def _stopwatch(self) -> Any:
        from toolkit.tuning.timing import Stopwatch  # it needs the compiler, whose absence `get_device` explains

        return Stopwatch(self._device)

    def _samples_of(self, family: str) -> list[Sample]:
        if family not in self._samples:
            if (samples := find_family(family).samples) is None:
                raise ValueError(f"{family} has no samples to tune it on; give its Variants some")
            self._samples[family] = list(resolve(samples)())
        return self._samples[family]

    def _trial(self, family: str, index: int) -> Any:
        from toolkit.tuning.trial import Trial

        return Trial(self._device, families[family], self._samples_of(family)[index], self._announce)

    def plan(self, names: list[str]) -> dict[str, Any]:
        device, plans = self._device, []
        for name in names or [name for name, family in families.items() if family.samples]:
            family = find_family(name)
            plans.append(
                {
                    "family": name,
                    "variants": [each.name for each in family.variants.values() if each.runs_on(device.target)],
                    "samples": [(each.name, each.is_timed, int(each.flops)) for each in self._samples_of(name)],
                    "path": str(rankings.path_of(device, name, family.modules())),
                }
            )
        return {"gpu": describe_gpu(device), "no_peer": peer.missing_peer(peer.DEVICE), "families": plans}

    def compile(self, family: str, variant: str) -> None:
        """Fills the disk cache, for the process that will do the trials. That one reports what cannot be compiled."""
        for index, sample in enumerate(self._samples_of(family)):
            if sample.is_timed or variant != families[family].default.name:
                self._trial(family, index).compile(variant)

    def trial(self, family: str, index: int, rivals: list[str], with_peer: bool) -> dict[str, Any]:
        stopwatch, trial = self._stopwatch, self._trial(family, index)
        return {"seconds": trial.run(rivals, stopwatch, with_peer), "kinds": sorted(trial.kinds)}
