"""Cuts a formula on a row into sweeps along it: one for each sum or maximum, and a last one that writes the results."""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import NamedTuple

from toolkit.formula.graph import CHEAP, LEAVES, Graph, Program

Source = tuple[str, int]
"""Where an input of a sweep is, and its number there: an "operand" of the op, a "held" row, or a row's "statistic"."""


class Sweep(NamedTuple):
    program: Program
    """Its outputs are the rows to hold, and then the term to reduce or, in the last sweep, the results."""
    sources: tuple[Source, ...]
    holds: tuple[int, ...]
    reduction: str | None


class Schedule(NamedTuple):
    sweeps: tuple[Sweep, ...]
    held: int
    """How many rows the sweeps pass on."""


def schedule(graph: Graph, results: Sequence[int], read_once: Container[str]) -> tuple[Schedule, list[str]]:
    """Also gives the operands' names. A later sweep is passed what is costly to compute, and the `read_once` inputs."""
    names, reductions = graph.inputs(results), graph.reductions(results)
    goals = [*([graph.code[node][1]] for node in reductions), list(results)]

    def is_worth_holding(node: int) -> bool:
        name, *rest = graph.code[node]
        return rest[0] in read_once if name == "input" else graph.varies[node] and name not in (*CHEAP, *LEAVES)

    made_in: dict[int, int] = {}
    held: list[int] = []
    for index, goal in enumerate(goals):
        for node in list(graph.reached(goal, {*reductions, *made_in})):
            if is_worth_holding(node) and made_in.setdefault(node, index) < index and node not in held:
                held.append(node)

    sweeps = []
    for index, goal in enumerate(goals):
        earlier = [node for node in held if made_in[node] < index]
        holds = [node for node in held if made_in[node] == index]
        program, inputs = graph.extract([*holds, *goal], {*reductions, *earlier})
        sources = tuple(
            ("held", held.index(node))
            if node in earlier
            else ("statistic", reductions.index(node))
            if node in reductions
            else ("operand", names.index(graph.code[node][1]))
            for node in inputs
        )
        reduction = graph.code[reductions[index]][0] if index < len(reductions) else None
        sweeps.append(Sweep(program, sources, tuple(map(held.index, holds)), reduction))
    return Schedule(tuple(sweeps), len(held)), names
