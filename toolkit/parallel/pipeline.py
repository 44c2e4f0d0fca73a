"""`Pipeline`: forward and backward for a batch, in microbatches, through a model's stages."""

from __future__ import annotations

import functools
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from toolkit import ops
from toolkit.core.arguments import check_integer
from toolkit.core.backward import add_to_grads
from toolkit.core.creation import as_tensors
from toolkit.core.local_sums import with_terms
from toolkit.core.recording import recorder, replay_log
from toolkit.core.tape import no_grad, phase, setting
from toolkit.core.tensor import Tensor, clock
from toolkit.nn.module import Module
from toolkit.parallel import schedules
from toolkit.parallel.microbatch import Options, Results, one_microbatch
from toolkit.parallel.pipeline_run import Unrolled
from toolkit.parallel.schedules import Schedule
from toolkit.parallel.stages import restage
from toolkit.program.static import StaticFunction, trace_once
from toolkit.program.trace import Trace
from toolkit.program.trees import AnyArray, flatten, unflatten
from toolkit.program.wrapper import unwrapped


class Pipeline:
    """``step(ids, labels)`` returns the batch's mean loss, and adds its gradients to `.grad`.

    The arguments are cut along their first axis. One microbatch is traced, as by `to_static`. A model with no stages
    simply accumulates its gradients.

    schedule
        "gpipe", "1f1b", "interleaved", "zero_bubble", or a `Schedule`. If that has another number of `chunks` on each
        stage than the model, the layers are dealt out anew, in place.
    loss
        ``loss(output, labels)``, a mean. By default the model's own `loss` method, or else cross-entropy.
    reduce_each
        Whether gradients are reduced after each microbatch, and not once: more bytes, but a sharded parameter's
        gradient is never held whole.
    weight
        From a microbatch's arguments to the number of terms in its mean. Our cross-entropies need none.
    whole
        The positions and keywords of the arguments that are not cut, such as a mask that all rows share.
    """

    _untraced = ("_static", "_unrolled")

    def __init__(
        self,
        model: Module,
        microbatches: int,
        schedule: str | Schedule = "1f1b",
        *,
        loss: Callable[..., Tensor] | None = None,
        chunks: int | None = None,
        reduce_each: bool = False,
        weight: Callable[..., Any] | None = None,
        whole: Sequence[int | str] = (),
    ) -> None:
        if not isinstance(unwrapped(model), Module):
            raise TypeError(f"model: got {type(model).__name__}, wanted a tk.nn.Module")
        if loss is not None and not callable(loss):
            raise TypeError(f"loss: got {loss!r}, wanted a function of the model's output and the labels")
        if weight is not None and not callable(weight):
            raise TypeError(f"weight: got {weight!r}, wanted a function of the step's arguments")
        self.model, microbatches = model, check_integer("microbatches", microbatches, least=1)
        stages, own_chunks = stages_of(model)
        if not isinstance(schedule, Schedule):
            keeps_chunks = schedule == "interleaved" and (own_chunks > 1 or not model._stages)
            schedule = schedules.schedule(
                schedule, stages, microbatches, own_chunks if chunks is None and keeps_chunks else chunks
            )
        if (schedule.microbatches, schedule.chunks) != (microbatches, chunks or schedule.chunks):
            raise ValueError(
                f"schedule: it has {schedule.microbatches} microbatches and {schedule.chunks} chunks a stage, "
                f"wanted {microbatches} and {chunks or schedule.chunks}"
            )
        self.schedule = schedule
        self._fit_model()
        self._function = functools.partial(
            one_microbatch, Options(model, loss, weight, microbatches, bool(reduce_each))
        )
        self._whole = [whole] if isinstance(whole, int | str) else list(whole)
        self._static = StaticFunction(self._function)
        self._static.name = "Pipeline"
        self._unrolled: weakref.WeakKeyDictionary[Trace, Unrolled] = weakref.WeakKeyDictionary()

    @property
    def microbatches(self) -> int:
        return self.schedule.microbatches

    def _fit_model(self) -> None:
        (stages, chunks), schedule = stages_of(self.model), self.schedule
        if stages != len(schedule.stages) or (schedule.chunks > 1 and not self.model._stages):
            raise ValueError(
                f"schedule: it is for {len(schedule.stages)} stages of {schedule.chunks} chunks, and the model has "
                f"{stages}; tk.parallelize(model, mesh, pipeline='pp') makes them, and comes first"
            )
        if chunks != schedule.chunks:
            if tracing := recorder.get():
                tracing.refuse("deals a model's layers out anew", "Make this Pipeline last, or call it once outside")
            restage(unwrapped(self.model), schedule.chunks)

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        if replay_log.get():
            raise RuntimeError("Pipeline: it runs backward itself, so put recompute on the layers inside it")
        self._fit_model()
        layout, given, is_cut = self._arguments(args, kwargs)
        with no_grad():
            batches = [
                [self._part(*each, index) for each in zip(given, is_cut, strict=True)]
                for index in range(self.microbatches)
            ]
        trace, unrolled = self._prepare(layout, batches[0])
        started, outputs = next(clock), unrolled.run(trace.parameters, batches)
        first: Results = trace.deliver(outputs[0], batches[0])
        has_own = first.sparse or any(each is not None for each in first.inputs)
        results = [first, *(trace.deliver(each, []) for each in outputs[1:] if has_own)]
        with no_grad(), setting(phase, "backward"):
            gradients = dict(zip(first.owners.dense, first.dense, strict=True))
            for leaf in [leaf for leaf, terms in gradients.items() if isinstance(terms, list)]:
                leaf.grad = with_terms(leaf._held_grad(), gradients.pop(leaf))
            for index, leaf in enumerate(first.owners.sparse):
                gradients[leaf] = functools.reduce(operator.add, (each.sparse[index] for each in results))
            add_to_grads(gradients, started)
            of_inputs: list[tuple[Tensor, list[Any]]] = [
                (arg, [each.inputs[at] for each in results])
                for at, arg in enumerate(args)
                if first.inputs[at] is not None
            ]
            joined = [
                (arg, ops.concatenate(parts) if parts[0].shape != arg.shape else sum(parts[1:], parts[0]))
                for arg, parts in of_inputs
            ]
        for position, (arg, grad) in enumerate(joined, 1):
            arg.backward(grad, retain_graph=position < len(joined))
        return first.loss

    def _arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, list[Tensor], list[bool]]:
        """Their layout, their tensors, and whether each is cut."""
        named: dict[int | str, Any] = dict([*enumerate(args), *kwargs.items()])
        if unknown := [each for each in self._whole if each not in named]:
            raise TypeError(f"whole: got {unknown[0]!r}, wanted positions and keywords among {list(named)}")
        arrays: list[Any] = []
        layout, owners = flatten((args, kwargs), arrays, AnyArray), []
        for name, value in named.items():
            own: list[Any] = []
            flatten(value, own, AnyArray)
            owners += [name] * len(own)
        given = (
            as_tensors(*[slot.tensor for slot in self.model._slots()[:1]], *arrays)[-len(arrays) :] if arrays else []
        )
        is_cut = [name not in self._whole and each.ndim > 0 for name, each in zip(owners, given, strict=True)]
        lengths = [(name, len(each)) for name, each, cut in zip(owners, given, is_cut, strict=True) if cut]
        if not lengths:
            raise TypeError("Pipeline: wanted arrays or tensors whose first axis is the batch, such as ids and labels")
        if not (batch := lengths[0][1]) or batch % self.microbatches:
            raise ValueError(
                f"Pipeline: got a batch of {batch}, wanted a multiple of microbatches = {self.microbatches}"
            )
        for name, length in (each for each in lengths if each[1] not in (1, batch)):
            raise ValueError(
                f"Pipeline: argument {name!r} has {length} rows, and the batch {batch}; "
                f"if every microbatch needs all of it, give the Pipeline whole=[{name!r}]"
            )
        if any(each.requires_grad and not any(each is arg for arg in args) for each in given):
            raise ValueError("Pipeline: only a positional argument can get a gradient; detach the others")
        return layout, given, [cut and len(each) == batch for cut, each in zip(is_cut, given, strict=True)]

    def _part(self, whole: Tensor, is_cut: bool, index: int) -> Tensor:
        own = whole
        if is_cut and self.microbatches > 1:
            rows = len(whole) // self.microbatches
            own = whole[index * rows : (index + 1) * rows]
            own = own.reshard(whole.spec.reduced().placements) if whole.mesh else own
        return own.detach().requires_grad_(whole.requires_grad)

    def _prepare(self, layout: Any, batch: list[Tensor]) -> tuple[Trace, Unrolled]:
        """The trace of a microbatch, and its steps for each turn."""
        (args, kwargs), outer = unflatten(layout, iter(batch)), recorder.get()
        if outer is None:
            trace = self._static.trace(*args, **kwargs)
        else:  # an enclosing trace watches the Python for itself
            with setting(recorder, None):
                trace = trace_once(self._function, *args, **kwargs)
            for owner, name in trace._recorder.settings_read:
                outer.read_setting(owner, name)
            for source in trace.guard.unwatched:
                outer.cannot_watch(source)
        if trace.grads_read or trace.grads_written:
            raise RuntimeError("Pipeline: the model or the loss touches a `.grad`; do that outside")
        if trace not in self._unrolled:
            self._unrolled[trace] = Unrolled(trace.forward, self.schedule)
        return trace, self._unrolled[trace]

    def __repr__(self) -> str:
        return f"Pipeline of {type(unwrapped(self.model)).__name__}, {self.schedule!r}"


def stages_of(model: Module) -> tuple[int, int]:
    """The number of stages, and of chunks on each."""
    entries = [layer._stage for _, layer in model.named_modules() if layer._stage is not None]
    if not entries:
        return 1, 1
    stages = entries[0].whole.shape[entries[0].dim(entries[0].stage_axis or "")]
    return stages, (1 + max(each.chunk for each in entries)) // stages
