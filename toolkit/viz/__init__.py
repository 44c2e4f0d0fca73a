"""Pictures of real objects. Each accepts `ax=` and returns its matplotlib figure, which a notebook shows once."""

from toolkit.viz.attention import attention_heads, attention_maps, attention_tiles
from toolkit.viz.counterexamples import counterexample
from toolkit.viz.dispatching import dispatch
from toolkit.viz.embedding import embedding_rows
from toolkit.viz.experts import expert_load
from toolkit.viz.exploring import explore
from toolkit.viz.figures import panels
from toolkit.viz.holding import holdings
from toolkit.viz.interacting import interact
from toolkit.viz.ledgers import ledger
from toolkit.viz.listings import source
from toolkit.viz.meshes import mesh
from toolkit.viz.profiles import profile, roofline
from toolkit.viz.programs import memory, program
from toolkit.viz.reshards import reshard
from toolkit.viz.rings import ring
from toolkit.viz.rules import rule
from toolkit.viz.style import device_color
from toolkit.viz.tensors import tensor
from toolkit.viz.timelines import timeline
from toolkit.viz.training import loss_curve
from toolkit.viz.transfers import traffic
from toolkit.viz.warps import accesses

__all__ = [
    "accesses",
    "attention_heads",
    "attention_maps",
    "attention_tiles",
    "counterexample",
    "device_color",
    "dispatch",
    "embedding_rows",
    "expert_load",
    "explore",
    "holdings",
    "interact",
    "ledger",
    "loss_curve",
    "memory",
    "mesh",
    "panels",
    "profile",
    "program",
    "reshard",
    "ring",
    "roofline",
    "rule",
    "source",
    "tensor",
    "timeline",
    "traffic",
]


def __dir__() -> list[str]:
    return __all__
