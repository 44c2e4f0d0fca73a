"""`compare_plans`: searches the ways of using some devices for one training step."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from toolkit.core.arguments import check_integer
from toolkit.dtypes import bfloat16
from toolkit.models.config import DecoderConfig
from toolkit.models.decoder import Decoder
from toolkit.nn.module import Module
from toolkit.nn.optimizers import AdamW
from toolkit.nn.transformer import Transformer, TransformerConfig
from toolkit.planner.candidates import Candidate, Space, mixtures
from toolkit.planner.hardware import Chip, as_hardware
from toolkit.planner.ranking import Plan, Ranking
from toolkit.planner.screening import Screen
from toolkit.planner.training import price_pipeline
from toolkit.planner.twins import twin_of, workload_of
from toolkit.program.wrapper import unwrapped

LAYERS_TO_TRACE = 600
"""Over all the plans that are priced, which bounds the search's time."""
FEWEST_PRICED, MOST_PRICED = 6, 24


def compare_plans(
    config: TransformerConfig | DecoderConfig | Module,
    devices: int,
    *,
    batch: int,
    length: int | None = None,
    dtype: Any = None,
    hardware: Chip = "a100",
    plan: Any = None,
    inputs: Sequence[Any] | None = None,
    loss: Callable[..., Any] | None = None,
    priced: int | None = None,
) -> Ranking:
    """Rank plans for one AdamW step on `batch` sequences, by default as long as the context.

    `config` is a model, which is not changed, or the config of one, which is then in `dtype` or bfloat16. The search is
    over the sizes of pipeline, data, expert, context and tensor axes, sharded parameters, sequence parallelism,
    microbatches under 1F1B, and recomputation unless the model already has it. A quick guess picks the `priced` most
    promising, half of them without sharded parameters. `plan` is what the axis "tp" does to a model of your own; by
    default, pairs of `Linear`s are split. `inputs` and `loss` are as in `price_training`.
    """
    chip, devices, batch = (
        as_hardware(hardware),
        check_integer("devices", devices, least=1),
        check_integer("batch", batch, least=1),
    )
    model = _model_of(config, dtype)
    if length is not None and getattr(getattr(model, "config", None), "positions", "learned") == "learned":
        check_integer("length", length, 1, getattr(getattr(model, "config", None), "context", length))
    workload = workload_of(model, length, inputs, loss)
    screen = Screen(model, workload, chip, batch)
    space = Space(model, plan, (*workload.kinds[0][0], 1)[0], screen.has_attention)
    guesses = {each: screen.guess(each, space.layers) for each in space.candidates(devices, batch)}
    if not guesses:
        heads = f"a divisor of heads = {space.heads}" if space.heads else "any size"
        raise ValueError(
            f"devices: got {devices}, wanted a divisor of batch = {batch} times {heads}, "
            f"times up to {space.layers} stages"
        )
    own_groups = {layer.groups for layer in mixtures(model) if layer.capacity_factor is not None} - {"per_shard"}

    def priced_plan(chosen: Candidate, keeps_groups: bool = False) -> Plan:
        shards = chosen.dp * chosen.ep
        groups = None if keeps_groups or not any(int(each) % shards for each in own_groups) else shards
        unpriced: Any = None
        draft = Plan(
            chosen.mesh,
            space.strategy(chosen),
            unpriced,
            chosen.microbatches,
            chosen.recompute,
            chosen.reduce_each,
            groups,
        )
        step = draft.apply(twin_of(model, keeps_plan=False), workload.loss)
        return dataclasses.replace(draft, price=price_pipeline(step, workload, batch, chip))

    budget = (
        min(max(LAYERS_TO_TRACE // space.layers, FEWEST_PRICED), MOST_PRICED)
        if priced is None
        else check_integer("priced", priced, least=1)
    )
    order = sorted(guesses, key=lambda each: (max(guesses[each].memory, chip.memory), guesses[each].seconds))
    found: dict[Candidate, Plan] = {}
    refused: dict[tuple[str, ...], Exception] = {}
    for first in _varied(order):
        axes = tuple(axis for axis in first.mesh.axis_names if axis != "dp")
        if len({each[:7] for each in found}) == budget or any(set(each) <= set(axes) for each in refused):
            continue
        try:
            found[first] = priced_plan(first)
        except ValueError as error:  # such as a mask on a ring
            refused[axes] = error
            continue
        if not found[first].price.fits:  # the guess was too low, so try the same mesh with less
            limit = guesses[first].memory * chip.memory / found[first].price.memory_per_device
            smaller = (each for each in order if each[:7] == first[:7] and guesses[each].memory <= limit)
            found.update((each, priced_plan(each)) for each in itertools.islice(smaller, 1))
    if not found:
        raise next(iter(refused.values()))
    best = min(found, key=lambda each: (not found[each].price.fits, found[each].price.estimated_seconds))
    as_it_is = [priced_plan(best, keeps_groups=True)] if found[best].groups else []
    return Ranking(
        [*found.values(), *as_it_is],
        chip,
        len(guesses),
        {" and ".join(axes): str(error) for axes, error in refused.items()},
    )


def _model_of(given: Any, dtype: Any) -> Module:
    if isinstance(given, TransformerConfig | DecoderConfig):
        kind: Any = Transformer if isinstance(given, TransformerConfig) else Decoder
        return kind(given, bfloat16 if dtype is None else dtype, "meta")
    if not isinstance(unwrapped(given), Module):
        raise TypeError(
            f"config: got {type(given).__name__}, wanted a tk.nn.Module, a TransformerConfig or a DecoderConfig"
        )
    twin = twin_of(unwrapped(given), keeps_plan=False)
    return twin if dtype is None else twin.to(dtype=dtype)


def _varied(order: Sequence[Candidate]) -> Iterator[Candidate]:
    """The best of each mesh and strategy: with and without sharded parameters in turn, and new meshes first."""
    sides = []
    for is_sharded in False, True:
        firsts: dict[tuple[Any, ...], Candidate] = {}
        for size in 5, 7:
            for each in (each for each in order if each.is_sharded == is_sharded):
                firsts.setdefault(each[:size], each)
        sides.append(dict.fromkeys(firsts.values()))
    return filter(None, itertools.chain(*itertools.zip_longest(*sides)))


def train_step(model: Transformer, optimizer: AdamW, ids: Any, labels: Any) -> None:
    model.loss(ids, labels).backward()
    optimizer.step()
    optimizer.zero_grad()
