"""For the benchmark's child process: softmax kills it, RMSNorm is wrong, and so is every model's attention."""

import os

import toolkit as tk
from toolkit.ops.attention import variants


def unmasked(ctx, *arrays, **attrs):
    variants.cuda.varlen_forward(ctx, *arrays, **attrs | {"causal_offset": None})


def wrong_rms_norm(ctx, *arrays, **attrs):
    right(ctx, *arrays, **attrs | {"epsilon": 0.5})


variants.varlen_forward.variants["unmasked"] = tk.tuning.Variant("unmasked", unmasked)
rms_norm, softmax = (tk.core.registry.find(name) for name in ("rms_norm", "softmax"))
right = rms_norm.launcher("cuda")
rms_norm._launchers["cuda"], softmax._launchers["cuda"] = wrong_rms_norm, lambda *args, **attrs: os._exit(3)
