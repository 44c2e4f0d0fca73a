"""``python -m toolkit demo`` and ``python -m toolkit doctor``. The tour notebook reuses the demo's parts."""
