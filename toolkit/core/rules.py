"""`tk.rule`: asks an op's sharding rule about Specs, with no data."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from toolkit.core import registry
from toolkit.core.op import Op, TensorType
from toolkit.core.planning import ask_rule
from toolkit.dtypes import float32, int32
from toolkit.sharding import Spec
from toolkit.sharding.rules import EinsumRule, RuleResult, mesh_of


class OpRule:
    """The sharding rule of one op. Trailing inputs and attributes that have defaults may be left out."""

    def __init__(self, op: Op) -> None:
        self.op = op

    def forward(self, *inputs: Spec | None, **attrs: Any) -> RuleResult:
        """Where the inputs must be moved, and where the outputs then are."""
        given = self._padded(inputs, self.op.inputs)
        mesh_of(given)
        if isinstance(self.op.rule, EinsumRule):
            attrs = self.op.rule.settle(given, attrs)
        types = [
            None if spec is None else TensorType(spec.shape, int32 if name in self.op.integer_inputs else float32)
            for name, spec in zip(self.op.inputs, given, strict=True)
        ]
        try:
            shapes = [each and each.shape for each in self.op.output_types(types, attrs)]
        except (TypeError, ValueError) as error:
            error.add_note(f"The rule takes the arguments of {self.op!r}, which a function in tk.ops may prepare.")
            raise
        return ask_rule(self.op, self.op.rule, given, shapes, attrs)

    def reverse(self, inputs: Sequence[Spec | None], outputs: Sequence[Spec | None], **attrs: Any) -> RuleResult:
        """Placements for the inputs that give outputs placed as nearly like `outputs` as the op allows."""
        if not isinstance(self.op.rule, EinsumRule):
            raise TypeError(f"{self.op.name}: only an einsum_rule can be reversed, and its rule is {self.op.rule!r}")
        padded = self._padded(inputs, self.op.inputs), self._padded(outputs, self.op.outputs)
        return self.op.rule.reverse(*padded, **attrs).named(self.op.name, self.op.arguments)

    def grad(self, *inputs: Spec | None, **attrs: Any) -> RuleResult:
        """The forward rule of the op's gradient op."""
        if self.op.grad is None:
            raise TypeError(f"{self.op.name}: its backward is made of other ops; ask for their rules")
        return OpRule(self.op.grad).forward(*inputs, **attrs)

    def _padded(self, specs: Sequence[Spec | None], names: Sequence[str]) -> list[Spec | None]:
        if len(specs) > len(names):
            raise TypeError(f"{self.op.name}: got {len(specs)} Specs, wanted {len(names)}: {', '.join(names)}")
        return [*specs, *[None] * (len(names) - len(specs))]

    def __repr__(self) -> str:
        return f"<rule of {self.op!r}>"


def rule(name: str | Op) -> OpRule:
    """The sharding rule of an op, which is given by name or as itself."""
    return OpRule(name if isinstance(name, Op) else registry.find(name))
