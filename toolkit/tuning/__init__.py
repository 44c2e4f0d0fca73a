"""Kernel variants: declare them, force one, see which ran, and find the fastest on this GPU."""

from toolkit.core.variants import Sample, Variant, Variants
from toolkit.tuning.choosing import use, variants
from toolkit.tuning.tuner import tune

__all__ = ["Sample", "Variant", "Variants", "tune", "use", "variants"]


def __dir__() -> list[str]:
    return __all__
