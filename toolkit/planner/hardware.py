"""The speeds behind time estimates."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass

import numpy as np

from toolkit.core.arguments import check_integer, check_number
from toolkit.dtypes import bfloat16, float16, float64
from toolkit.program.program import Step, present
from toolkit.sharding import Mesh


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """One kind of chip and its links, in bytes and seconds. The defaults are nominal figures for an A100 80GB."""

    name: str = "custom"
    memory: float = 80e9
    half_flops: float = 312e12
    """Operations a second in float16, and in bfloat16 unless `bfloat_flops` is given."""
    float_flops: float = 19.5e12
    """In any other dtype."""
    memory_bandwidth: float = 2.0e12
    devices_a_node: int = 8
    node_bandwidth: float = 300e9
    """What one device can send to others in its node."""
    network_bandwidth: float = 25e9
    """What one device can send to other nodes."""
    latency: float = 5e-6
    """Of one round of a collective; n devices take log2(n) rounds."""
    efficiency: float = 0.6
    """The share of each of these speeds that is reached."""
    bfloat_flops: float | None = None
    tf32_flops: float = 156e12
    """In float32, once `set_float32_matmul_precision` allows TF32."""

    def __post_init__(self) -> None:
        check_integer("devices_a_node", self.devices_a_node, least=1)
        check_number("latency", self.latency, least=0)
        check_number("efficiency", self.efficiency, 0, 1)
        for name, value in dataclasses.asdict(self).items():
            is_exempt = name in ("name", "latency") or (name == "bfloat_flops" and value is None)
            if not is_exempt and not check_number(name, value) > 0:
                raise ValueError(f"{name}: got {value!r}, wanted a number above 0")

    def seconds(self, step: Step) -> float:
        """A kernel takes as long as its arithmetic or its memory traffic, whichever is longer."""
        values = present((*step.inputs, *step.outputs))
        if step.collective and step.mesh_axis:
            return self._collective_seconds(values[0].spec.mesh, step.mesh_axis, step.bytes_per_device)
        if any(made.base != made.name for made in present(step.outputs)):  # a view
            return 0
        flops = self._flops({value.dtype for value in values}, step.allow_tf32)
        traffic = sum(value.bytes_per_device for value in (*values, *step.mutates))
        return max(step.flops_per_device / flops, traffic / self.memory_bandwidth) / self.efficiency

    def _flops(self, dtypes: set[np.dtype], allow_tf32: bool) -> float:
        if bfloat16 in dtypes:
            return self.bfloat_flops or self.half_flops
        if float16 in dtypes:
            return self.half_flops
        return self.tf32_flops if allow_tf32 and float64 not in dtypes else self.float_flops

    def _collective_seconds(self, mesh: Mesh, axis: str, sent: int) -> float:
        """Ranks fill nodes in order, so the last mesh axes are those that stay inside one."""
        dim = mesh.dim(axis)
        in_one_node = mesh.size <= self.devices_a_node or self.devices_a_node % math.prod(mesh.shape[dim:]) == 0
        bandwidth = self.node_bandwidth if in_one_node else self.network_bandwidth
        return self.latency * math.ceil(math.log2(mesh.shape[dim])) + sent / (bandwidth * self.efficiency)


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
    ),
}


def as_hardware(hardware: Hardware | str) -> Hardware:
    if isinstance(hardware, Hardware):
        return hardware
    if not isinstance(hardware, str) or hardware not in KNOWN:
        raise ValueError(f"hardware: got {hardware!r}, wanted a tk.Hardware or one of {', '.join(KNOWN)}")
    return KNOWN[hardware]
