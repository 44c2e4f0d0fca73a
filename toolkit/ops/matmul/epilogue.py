"""What a product does with data that it holds anyway, so that no other kernel need read it again.

A `gemm` gets an `Epilogue` as its last argument. `cuda_epilogue.py` has the device functions for its two parts, and
does in launches of their own whatever a kernel leaves undone.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from toolkit.devices.arrays import Array
from toolkit.formula.graph import Program


class Epilogue(NamedTuple):
    """Either part may be absent.

    formula, inputs, outputs
        ``out, *outputs = formula(a @ b + bias, *inputs)``, element by element, on arrays like `out`: an activation, or
        its derivative.
    sums, summed
        `sums` [batch, n] gets the sums over the depth of the operand `summed`, 0 for a and 1 for b, which is stored as
        [batch, depth, n]. Beside a weight's gradient, they are that of the bias.
    """

    formula: Program | None = None
    inputs: tuple[Array, ...] = ()
    outputs: tuple[Array, ...] = ()
    sums: Array | None = None
    summed: int = 0

    def only(self, has_formula: bool, has_sums: bool) -> Epilogue:
        return self._replace(formula=self.formula if has_formula else None, sums=self.sums if has_sums else None)


def on_product(op: Any, product: str, keeps_product: bool, **attrs: Any) -> tuple[Program, list[str]]:
    """The formula of an elementwise op whose input of that name is the product, and the names of its other inputs."""
    graph, nodes = op.present_results(attrs)
    nodes = [graph.input(product).node, *nodes]
    code, results = graph.extract(nodes)[0]
    return Program(code, results if keeps_product else results[1:]), graph.inputs(nodes)[1:]
