"""Pictures of real objects. Each function accepts `ax=` and returns its matplotlib figure."""

from toolkit.viz.experts import expert_load
from toolkit.viz.figures import panels
from toolkit.viz.holding import holdings
from toolkit.viz.style import device_color
from toolkit.viz.training import loss_curve

__all__ = ["device_color", "expert_load", "holdings", "loss_curve", "panels"]
