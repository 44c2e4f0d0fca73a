"""The speeds behind time estimates."""

from __future__ import annotations

import dataclasses
import difflib
import json
import math
import os
import reprlib
import tomllib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from toolkit.core.arguments import check_integer, check_number
from toolkit.dtypes import bfloat16, float16, float64
from toolkit.program.program import Step, present
from toolkit.sharding import Mesh

TILE = 128 * 256
"""The elements of a product that one multiprocessor computes at a time."""
TILE_OVERHEAD = 512
"""Filling a tile's pipeline and writing it out take as long as so many steps along the depth."""
ATTENTION_OVERHEAD = 4096
"""The length at which attention reaches half of its best rate: short rows are mostly edges, set-up and softmax."""


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """One kind of chip and its links, in bytes and seconds. The defaults are nominal figures for an A100 80GB."""

    name: str = "custom"
    memory: float = 80e9
    half_flops: float = 312e12
    """Operations a second in float16, and in bfloat16 unless `bfloat_flops` is given."""
    float_flops: float = 19.5e12
    """In float32 and integers."""
    memory_bandwidth: float = 2.0e12
    devices_a_node: int = 8
    node_bandwidth: float = 300e9
    """What one device can send to others in its node."""
    network_bandwidth: float = 25e9
    """What one device can send to other nodes."""
    latency: float = 5e-6
    """Of one round of a collective; n devices take log2(n) rounds."""
    efficiency: float = 0.76
    """The share of each of these speeds that a large kernel or message reaches."""
    bfloat_flops: float | None = None
    tf32_flops: float = 156e12
    """In float32, once `set_float32_matmul_precision` allows TF32."""
    double_flops: float | None = None
    """In float64; by default half of `float_flops`."""
    multiprocessors: int = 108
    attention_efficiency: float = 0.65
    """A long attention's rate on tensor cores, over a large product's."""
    launch: float = 4e-6
    """The least time that a kernel takes."""

    def __post_init__(self) -> None:
        check_integer("devices_a_node", self.devices_a_node, least=1)
        check_integer("multiprocessors", self.multiprocessors, least=1)
        for name in "latency", "launch":
            check_number(name, getattr(self, name), least=0)
        for name in "efficiency", "attention_efficiency":
            check_number(name, getattr(self, name), 0, 1)
        for name, value in dataclasses.asdict(self).items():
            is_exempt = name in ("name", "latency", "launch") or (
                name in ("bfloat_flops", "double_flops") and value is None
            )
            if not is_exempt and not check_number(name, value) > 0:
                raise ValueError(f"{name}: got {value!r}, wanted a number above 0")

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> Hardware:
        """From a .json or .toml file with these names. The others come from its `base`, which by default is "a100"."""
        path = Path(path)
        if (parse := {".json": json.loads, ".toml": tomllib.loads}.get(path.suffix.lower())) is None:
            raise ValueError(f"{path}: wanted a .json or a .toml file")
        try:
            figures = parse(path.read_text("utf-8-sig"))
            if not isinstance(figures, dict) or not figures:
                raise ValueError(f"got {reprlib.repr(figures)}, wanted figures by name")
            base, names = str(figures.pop("base", "a100")).lower(), [each.name for each in dataclasses.fields(cls)]
            if base not in KNOWN:
                raise ValueError(f"base: got {base!r}, wanted one of {', '.join(KNOWN)}")
            for name in figures.keys() - set(names):
                raise ValueError(
                    f"got the name {name!r}, wanted {' or '.join(difflib.get_close_matches(name, names) or names)}"
                )
            found = dataclasses.replace(KNOWN[base], **{**figures, "name": str(figures.get("name") or path.stem)})
            for name in (name for name in figures if name.endswith(("memory", "flops", "bandwidth"))):
                if figures[name] is not None and figures[name] < 1e6:
                    raise ValueError(f"{name}: got {figures[name]}, wanted bytes or operations in full, such as 80e9")
            return found
        except (TypeError, ValueError) as error:
            raise ValueError(f"{path}: {error}") from None

    def seconds(self, step: Step) -> float:
        """A kernel takes as long as its arithmetic or its memory traffic, whichever is longer."""
        values = present((*step.inputs, *step.outputs))
        if step.collective and step.mesh_axis:
            return self.collective_seconds(
                values[0].spec.mesh.whole, step.mesh_axis, step.collective, step.bytes_per_device
            )
        if any(made.base != made.name for made in present(step.outputs)):  # a view
            return 0
        rate = self.rate({value.dtype for value in values}, step.allow_tf32)
        return self.kernel_seconds(*shape_of(step), rate, step.flops_per_device * padding_of(step), traffic_of(step))

    def rate(self, dtypes: set[np.dtype], allow_tf32: bool = False) -> float:
        if bfloat16 in dtypes:
            return self.bfloat_flops or self.half_flops
        if float16 in dtypes:
            return self.half_flops
        if float64 in dtypes:
            return self.double_flops or self.float_flops / 2
        return self.tf32_flops if allow_tf32 else self.float_flops

    def kernel_seconds(self, kind: str, size: float, rate: float, flops: float, traffic: float) -> float:
        """On tensor cores, the share of `rate` depends on the `kind` and the `size`: see `shape_of`."""
        if rate > self.float_flops and kind == "attention":
            rate *= self.attention_efficiency * (size + 1) / (size + 1 + ATTENTION_OVERHEAD)
        elif rate > self.float_flops and kind == "product" and flops and size:
            tiles, depth = math.ceil(size / TILE), flops / (2 * size)
            splits = max(min(self.multiprocessors // tiles, depth // TILE_OVERHEAD), 1)
            waves = tiles * splits / self.multiprocessors
            # On average, half of the last wave of tiles is empty.
            rate *= depth / (depth + splits * TILE_OVERHEAD) * waves / max(waves + 0.5, 1)
        return max(max(flops / rate, traffic / self.memory_bandwidth) / self.efficiency, self.launch)

    def collective_seconds(self, mesh: Mesh, axis: str, kind: str, sent: float) -> float:
        """Ranks fill nodes in order, so the last mesh axes are those that stay inside one."""
        dim, node = mesh.dim(axis), self.devices_a_node
        devices, stride = mesh.shape[dim], mesh.root_strides[dim]
        near = max(node // stride, 1)  # the members of a group that share a node
        if mesh.root.size <= node or node % (devices * stride) == 0:
            bandwidth = self.node_bandwidth
        elif kind in ("all_reduce", "all_gather", "reduce_scatter") and devices % near == 0:
            bandwidth = min(
                near * self.network_bandwidth, max(self.node_bandwidth, self.network_bandwidth)
            )  # a ring leaves by each one's link
        elif kind == "all_to_all" and devices > near:
            bandwidth = self.network_bandwidth * (devices - 1) / (devices - near)
        else:
            bandwidth = self.network_bandwidth
        rounds = 1 if kind in ("send", "ppermute") else math.ceil(math.log2(devices))
        return self.latency * rounds + sent / (bandwidth * self.efficiency)


def shape_of(step: Step) -> tuple[str, int]:
    """ "product" and the elements of one device's result, "attention" and the length, or "other"."""
    inputs, outputs = present(step.inputs), present(step.outputs)
    if step.plan is None or step.plan.op.is_users or not outputs:
        return "other", 0
    if "attention" in step.op and inputs[0].spec.ndim > 3:
        return "attention", max(each.shape[1] for each in inputs[:2] if each.spec.ndim > 3)
    return "product" if "matmul" in step.op else "other", outputs[0].bytes_per_device // outputs[0].dtype.itemsize


def padding_of(step: Step) -> float:
    """Attention's kernels work at a head size that is a power of two."""
    if shape_of(step)[0] != "attention" or not (size := present(step.inputs)[0].shape[-1]):
        return 1
    return (1 << (size - 1).bit_length()) / size


def traffic_of(step: Step) -> int:
    """Each tensor is read or written once. An op that only looks things up reads no more than it writes."""
    read, written = (
        sum(value.bytes_per_device for value in present(side)) for side in (step.inputs, (*step.outputs, *step.mutates))
    )
    return written + (min(read, written) if step.op in ("embedding", "ring_finish") else read)


KNOWN = {
    "a100": Hardware(name="a100"),
    "h100": Hardware(
        name="h100",
        half_flops=989e12,
        float_flops=67e12,
        tf32_flops=494e12,
        memory_bandwidth=3.35e12,
        node_bandwidth=450e9,
        network_bandwidth=50e9,
        multiprocessors=132,
        efficiency=0.6,
    ),
    "t4": Hardware(
        name="t4",
        memory=16e9,
        half_flops=65e12,
        float_flops=8.1e12,
        bfloat_flops=8.1e12,  # its tensor cores take float16 alone
        tf32_flops=8.1e12,
        memory_bandwidth=0.3e12,
        devices_a_node=4,
        node_bandwidth=16e9,
        network_bandwidth=3e9,
        double_flops=0.25e12,
        multiprocessors=40,
        efficiency=0.6,
    ),
}


Chip = Hardware | str | os.PathLike[str]


def as_hardware(hardware: Chip) -> Hardware:
    if isinstance(hardware, Hardware):
        return hardware
    if isinstance(hardware, os.PathLike) or (isinstance(hardware, str) and Path(hardware).suffix):
        return Hardware.from_file(hardware)
    if not isinstance(hardware, str) or hardware.lower() not in KNOWN:
        raise ValueError(
            f"hardware: got {hardware!r}, wanted a tk.Hardware or one of {', '.join(KNOWN)}, or a .json or .toml file"
        )
    return KNOWN[hardware.lower()]
