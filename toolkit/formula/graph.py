"""What a formula computes: a list of instructions, each of which names earlier ones by position."""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

Instruction = tuple[Any, ...]
"""An operation and its operands. Those of `LEAVES` hold a name or a number's text instead."""

LEAVES = ("input", "constant", "truth")
REDUCTIONS = ("sum", "max")
COMPARISONS = ("less", "less_equal", "equal", "not_equal")
BITWISE = ("and", "or", "xor", "invert")
CHEAP = ("add", "subtract", "multiply", "negate", "abs", "reverse", "select", "number", *COMPARISONS, *BITWISE)
"""About one machine instruction each. `reverse` turns the order round, and `number` makes a truth value 0 or 1."""
_KEEP_INTEGERS = (*LEAVES, *REDUCTIONS, *CHEAP, "floor_divide", "remainder")


class Program(NamedTuple):
    """Part of a graph, with its inputs numbered. Equal formulas give equal programs, and so share their kernels."""

    code: tuple[Instruction, ...]
    outputs: tuple[int, ...]


def operands(instruction: Instruction) -> tuple[int, ...]:
    return () if instruction[0] in LEAVES else instruction[1:]


class Graph:
    """A node is a position in `code`. No instruction stands there twice."""

    def __init__(self) -> None:
        self.code: list[Instruction] = []
        self.is_truth: list[bool] = []
        self.varies: list[bool] = []
        """Whether a node differs along a row."""
        self._nodes: dict[Instruction, int] = {}

    def add(self, *instruction: Any, varies: bool = False) -> int:
        if instruction not in self._nodes:
            name, sources = instruction[0], operands(instruction)
            self._nodes[instruction] = len(self.code)
            self.code.append(instruction)
            passes_on = name in (*BITWISE, "select") and self.is_truth[sources[-1]]
            self.is_truth.append(name in (*COMPARISONS, "truth") or passes_on)
            self.varies.append(varies or (name not in REDUCTIONS and any(self.varies[each] for each in sources)))
        return self._nodes[instruction]

    def reached(self, nodes: Sequence[int], given: Container[int] = ()) -> Iterator[int]:
        """These nodes and what they are computed from, operands first. It does not look behind the `given` ones."""
        seen: set[int] = set()
        stack = [(node, False) for node in reversed(nodes)]
        while stack:
            node, is_ready = stack.pop()
            if is_ready:
                yield node
            elif node not in seen:
                seen.add(node)
                stack.append((node, True))
                stack += [(each, False) for each in reversed(() if node in given else operands(self.code[node]))]

    def inputs(self, nodes: Sequence[int]) -> list[str]:
        return [self.code[node][1] for node in self.reached(nodes) if self.code[node][0] == "input"]

    def reductions(self, nodes: Sequence[int]) -> list[int]:
        return [node for node in self.reached(nodes) if self.code[node][0] in REDUCTIONS]

    def extract(self, nodes: Sequence[int], given: Container[int] = ()) -> tuple[Program, tuple[int, ...]]:
        """The program that computes `nodes`, and the nodes that are its inputs: the graph's, and the `given` ones."""
        position: dict[int, int] = {}
        code: list[Instruction] = []
        inputs: list[int] = []
        for node in self.reached(nodes, given):
            instruction = self.code[node]
            if node in given or instruction[0] == "input":
                instruction = ("input", len(inputs))
                inputs.append(node)
            elif instruction[0] not in LEAVES:
                instruction = (instruction[0], *(position[each] for each in instruction[1:]))
            position[node] = len(code)
            code.append(instruction)
        return Program(tuple(code), tuple(position[node] for node in nodes)), tuple(inputs)

    def keeps_integers(self, node: int) -> bool:
        """Whether, as in Python, integers in give an integer out."""
        code = [self.code[each] for each in self.reached([node])]
        return all(name in _KEEP_INTEGERS for name, *_ in code) and all(
            text.lstrip("-").isdigit() for name, text, *_ in code if name == "constant"
        )

    def is_linear(self, nodes: Sequence[int], tensors: Container[str]) -> bool:
        """Whether the formula of a sum of `tensors` is the sum of its values, so that partial sums may pass."""
        degrees: dict[int, int] = {}
        for node in self.reached(nodes):
            name, *rest = self.code[node]
            found = tuple(degrees[each] for each in operands(self.code[node]))
            if any(found):
                degrees[node] = 1 if found in _LINEAR.get(name, ()) else _NONLINEAR
            else:
                degrees[node] = int(name == "input" and rest[0] in tensors)
        return all(degrees[node] == 1 for node in nodes)


_NONLINEAR = 2
_LINEAR: Mapping[str, Sequence[tuple[int, ...]]] = {  # the operands' degrees that give a result of degree 1
    "add": [(1, 1)],
    "subtract": [(1, 1)],
    "multiply": [(1, 0), (0, 1)],
    "divide": [(1, 0)],
    "negate": [(1,)],
}
