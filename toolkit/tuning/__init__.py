"""Kernel variants: declare them, force one, see which ran, and find the fastest on this GPU."""

from toolkit.core.variants import Variant, Variants
from toolkit.tuning.choosing import use, variants

__all__ = ["Variant", "Variants", "use", "variants"]
