"""What `compare_plans` returns: plans in order, each with the reason why it is behind the first."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from toolkit.comm.ledger import table
from toolkit.nn.module import Module
from toolkit.parallel.pipeline import Pipeline
from toolkit.parallel.strategy import parallelize
from toolkit.planner.candidates import Strategy, mixtures, recomputes, set_recompute
from toolkit.planner.hardware import Hardware
from toolkit.planner.pricing import Price, in_units
from toolkit.planner.streams import IDLE
from toolkit.sharding import Mesh


@dataclass(frozen=True)
class Plan:
    """`apply` does all of it. The placements alone are ``tk.parallelize(model, plan.mesh, **plan.strategy)``."""

    mesh: Mesh
    strategy: Strategy
    price: Price
    microbatches: int = 1
    recompute: bool = False
    reduce_each: bool = False
    groups: int | None = None
    """If set, the mixtures need so many `groups`, which changes what they drop."""
    why: str = ""
    """What puts it behind the first."""

    def apply(self, model: Module, loss: Callable[..., Any] | None = None) -> Pipeline:
        """Change the model in place, and return its forward and backward step."""
        if self.recompute and not recomputes(model):
            set_recompute(model)
        for layer in mixtures(model) if self.groups else ():
            layer.groups = self.groups or layer.groups
        parallelize(model, self.mesh, **self.strategy)
        return Pipeline(model, self.microbatches, loss=loss, reduce_each=self.reduce_each)

    def _row(self) -> tuple[str, ...]:
        axes = zip(self.mesh.axis_names, self.mesh.shape, strict=True)
        options = {"recompute": self.recompute, "reduce_each": self.reduce_each, f"groups={self.groups}": self.groups}
        return (
            ",".join(f"{name}={size}" for name, size in axes),
            " + ".join([*self.strategy, *(name for name, is_set in options.items() if is_set)]),
            str(self.microbatches),
            in_units(self.price.memory_per_device, "B"),
            in_units(self.price.bytes_per_device, "B"),
            in_units(self.price.estimated_seconds, "s"),
            self.why,
        )


class Ranking(list[Plan]):
    """The plans that fit in memory, by estimated time. `left_out` has the others, the smallest first.

    `considered` counts all the candidates, of which only the promising ones were priced. `refused` says, by mesh axes,
    why the model cannot run with them.
    """

    def __init__(
        self, plans: Iterable[Plan], hardware: Hardware, considered: int = 0, refused: Mapping[str, str] | None = None
    ) -> None:
        by_time = sorted(plans, key=lambda plan: plan.price.estimated_seconds)
        super().__init__(plan for plan in by_time if plan.price.fits)
        too_large = sorted(
            (plan for plan in by_time if not plan.price.fits), key=lambda plan: plan.price.memory_per_device
        )
        self.hardware, self.considered, self.refused = hardware, considered, dict(refused or {})
        self[1:], self.left_out = (
            [dataclasses.replace(plan, why=self._why(plan)) for plan in each] for each in (self[1:], too_large)
        )

    def _why(self, plan: Plan) -> str:
        return self._behind(plan.price, "recomputation" if self and plan.recompute > self[0].recompute else "")

    def explain(self, price: Price) -> str:
        """Why a price of the same step, such as that of your own plan, is behind the first."""
        if not isinstance(price, Price):
            raise TypeError(f"price: got {type(price).__name__}, wanted what tk.price_training returns")
        return self._behind(price, "")

    def _behind(self, price: Price, extra_work: str) -> str:
        if not price.fits:
            state, working = (in_units(each, "B") for each in (price.state_bytes, price.working_bytes))
            return f"it does not fit: {state} of state, and {working} of activations and gradients"
        if not self or price.estimated_seconds <= self[0].price.estimated_seconds:
            return "no plan that was priced is faster"
        best = self[0].price
        for_more_work = price.estimated_compute_seconds * max(
            1 - best.flops_per_device / (price.flops_per_device or 1), 0
        )
        costs = {
            extra_work or "more work on the busiest device": for_more_work,
            "smaller or more kernels": price.estimated_compute_seconds - best.estimated_compute_seconds - for_more_work,
        }
        for cause, seconds in price.waiting_seconds.items():
            costs["the pipeline's bubble" if cause == IDLE else f"waiting for {cause}"] = (
                seconds - best.waiting_seconds.get(cause, 0)
            )
        largest = sorted(costs, key=lambda cause: -costs[cause])[:2]
        reasons = [
            f"+{in_units(costs[cause], 's')} {cause}" for cause in largest if costs[cause] > 0.2 * costs[largest[0]] > 0
        ]
        return "; ".join(
            [
                ", ".join(reasons) or "it is as fast, to rounding",
                *(note for note in price.notes if note not in best.notes),
            ]
        )

    def __repr__(self) -> str:
        step = f"estimated step on {self.hardware.name}"
        header = ("mesh", "strategy", "microbatches", "memory/device", "sent/device", step, "behind the first by")
        lines = [table([header, *(plan._row() for plan in self)], "<<>>>><"), *self[0].price.notes] if self else []
        if any(plan.groups for plan in self):
            lines.append("groups=n: with the model's own `groups`, devices would gather each other's tokens.")
        if self.left_out:
            mesh, strategy, _, memory, *_ = self.left_out[0]._row()
            lines.append(
                f"Left out: {len(self.left_out)} that do not fit in {in_units(self.hardware.memory, 'B')}. "
                f"The smallest of them, {mesh} with {strategy}, needs {memory}."
            )
        lines += [f"No plan uses {axes}: {reason}" for axes, reason in self.refused.items()]
        if (priced := len(self) + len(self.left_out)) < self.considered:
            lines.append(f"Of {self.considered:,} candidates, the {priced} most promising were priced.")
        return "\n".join(lines)
