"""`compare_plans`: prices one training step under each way of using some devices."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from toolkit.comm.ledger import table
from toolkit.core.arguments import check_integer
from toolkit.core.tensor import Tensor
from toolkit.devices import get_device
from toolkit.dtypes import bfloat16, int32
from toolkit.nn.optimizers import AdamW
from toolkit.nn.transformer import Transformer, TransformerConfig
from toolkit.parallel.strategy import parallelize
from toolkit.planner.hardware import Hardware, as_hardware
from toolkit.planner.pricing import Price, in_units, price
from toolkit.sharding import Mesh
from toolkit.sharding.spec import replicated

Strategy = dict[str, Any]


@dataclass(frozen=True)
class Plan:
    """Use it as ``tk.parallelize(model, plan.mesh, **plan.strategy)``."""

    mesh: Mesh
    strategy: Strategy
    price: Price

    def _row(self) -> tuple[str, ...]:
        axes = zip(self.mesh.axis_names, self.mesh.shape, strict=True)
        return (
            ",".join(f"{name}={size}" for name, size in axes),
            " + ".join(self.strategy),
            in_units(self.price.memory_per_device, "B"),
            in_units(self.price.bytes_per_device, "B"),
            in_units(self.price.estimated_seconds, "s"),
        )


class Ranking(list[Plan]):
    """The plans that fit in memory, by estimated time. `left_out` has the others, the smallest first."""

    def __init__(self, plans: Iterable[Plan], hardware: Hardware) -> None:
        by_time = sorted(plans, key=lambda plan: plan.price.estimated_seconds)
        super().__init__(plan for plan in by_time if plan.price.fits)
        too_large = (plan for plan in by_time if not plan.price.fits)
        self.left_out = sorted(too_large, key=lambda plan: plan.price.memory_per_device)
        self.hardware = hardware

    def __repr__(self) -> str:
        header = ("mesh", "strategy", "memory/device", "sent/device", f"estimated step on {self.hardware.name}")
        lines = [table([header, *(plan._row() for plan in self)], "<<>>>")] if self else []
        if self.left_out:
            mesh, strategy, memory, *_ = self.left_out[0]._row()
            lines.append(
                f"Left out: {len(self.left_out)} that do not fit in {in_units(self.hardware.memory, 'B')}. "
                f"The smallest of them, {mesh} with {strategy}, needs {memory}."
            )
        return "\n".join(lines)


def compare_plans(
    config: TransformerConfig,
    devices: int,
    *,
    batch: int,
    length: int | None = None,
    dtype: Any = bfloat16,
    hardware: Hardware | str = "a100",
) -> Ranking:
    """Rank mesh shapes and strategies for one AdamW step on `batch` sequences, by default as long as the context.

    It tries the meshes whose axes divide the batch, the heads and the experts.
    """
    if not isinstance(config, TransformerConfig):
        raise TypeError(
            f"config: got {type(config).__name__}, wanted a tk.nn.TransformerConfig; for other models, use tk.price"
        )
    chip, devices = as_hardware(hardware), check_integer("devices", devices, least=1)
    tokens = config.context if length is None else check_integer("length", length, 1, config.context)
    ids = Tensor(replicated((check_integer("batch", batch, least=1), tokens)), int32, get_device("meta"), [])

    def priced(mesh: Mesh, strategy: Strategy) -> Plan:
        model = parallelize(Transformer(config, dtype, "meta"), mesh, **strategy)
        return Plan(mesh, strategy, price(train_step, model, AdamW(model.parameters()), ids, ids, hardware=chip))

    plans = list(itertools.starmap(priced, _candidates(config, devices, batch)))
    if not plans:
        raise ValueError(
            f"devices: got {devices}, wanted a divisor of batch = {batch} times a divisor of heads = {config.heads}"
        )
    return Ranking(plans, chip)


def train_step(model: Transformer, optimizer: AdamW, ids: Any, labels: Any) -> None:
    model.loss(ids, labels).backward()
    optimizer.step()
    optimizer.zero_grad()


def _candidates(config: TransformerConfig, devices: int, batch: int) -> Iterator[tuple[Mesh, Strategy]]:
    """The axes that communicate most come last, where ranks share a node."""
    for tensor, expert in itertools.product(_divisors(config.heads), _divisors(config.experts or 1)):
        data, remainder = divmod(devices, tensor * expert)
        if remainder or batch % (data * expert):
            continue
        axes = {name: size for name, size in {"dp": data, "ep": expert, "tp": tensor}.items() if size > 1} or {"dp": 1}
        megatron = {"tensor": "tp", "vocabulary": "tp"}
        choices: dict[str, list[Strategy]] = {
            "dp": [{"data": "dp"}, {"sharded_parameters": "dp"}][: min(data, 2)],
            "ep": [{"expert": "ep"}],
            "tp": [megatron, {**megatron, "sequence": True}],
        }
        for parts in itertools.product(*map(choices.__getitem__, axes)):
            yield Mesh(axes), {name: axis for part in parts for name, axis in part.items()}


def _divisors(number: int) -> list[int]:
    return [each for each in range(1, number + 1) if number % each == 0]
