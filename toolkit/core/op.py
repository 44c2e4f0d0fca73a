"""`Op`: everything that the toolkit needs to know about one operation."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from toolkit import interrupts
from toolkit.core import registry
from toolkit.core.seams import functions

Launcher = Callable[..., None]


class TensorType(NamedTuple):
    """A global shape and a dtype: all that `infer` knows of a tensor."""

    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Op:
    """An operation on tensors. Call it as ``op(*inputs, **attrs)``; an absent input is None.

    inputs, outputs
        Their names.
    ``infer(*input types, **attrs)``
        Checks the arguments and returns each output's ``(shape, dtype)``, or None for one that is not wanted.
        By default every output is like the first input.
    ``cuda(ctx, *inputs, *outputs, **attrs), cpu(...)``
        Launchers, which fill the allocated local outputs. `cuda` also serves the emulator.
        A string ``"module:function"`` is imported on first use.
    ``numpy(*inputs, **attrs)``
        In place of `cpu`: a function that returns the local outputs.
    rule
        An `einsum_rule`, or a function from input Specs and attrs to ``(input Specs, output Specs)``.
        Without one, the inputs are replicated.
    ``backward(call, *output gradients)``
        Returns a gradient or None for each input, computed with other ops. It reads the values named in `saves` as
        ``call.name``. The gradient of an unused output is None, and `constant_outputs` get no argument at all.
    grad
        The op that `backward` is built on; its rule answers ``tk.rule(name).grad``.
    mutates
        The inputs that the launchers write to.
    ``flops(*input types, **attrs)``
        Floating-point operations for the global shapes. By default, one for each element of the largest tensor.
    ``flops_per_device(*input Specs, **attrs)``
        Those of the slowest device, where the work is not spread as the data is. By default, the largest shard's share.
    integer_inputs
        Inputs that hold indices, for when a rule is asked about Specs, which have no dtype.
    view
        The one output is the first input's memory under another shape, so there is no launcher.
    """

    _untraced: tuple[str, ...] = ("plans", "_launchers")  # tells `to_static` that a trace depends on the others
    only_copies = False  # true of ours that do no arithmetic, whose backward therefore takes gradients of any dtype
    is_listed = True  # whether `tk.rule` knows it by name
    is_pure = False  # true of ops whose launchers are ours, whoever declared them

    def __init__(
        self,
        name: str,
        *,
        inputs: Sequence[str],
        outputs: Sequence[str] = ("out",),
        infer: Callable[..., Any] | None = None,
        cuda: Launcher | str | None = None,
        cpu: Launcher | str | None = None,
        numpy: Callable[..., Any] | None = None,
        rule: Any = None,
        saves: Sequence[str] = (),
        backward: Callable[..., Any] | None = None,
        constant_outputs: Sequence[str] = (),
        grad: Op | None = None,
        mutates: Sequence[str] = (),
        flops: Callable[..., int] | None = None,
        flops_per_device: Callable[..., int] | None = None,
        integer_inputs: Sequence[str] = (),
        view: bool = False,
    ) -> None:
        self.name = name
        self.inputs, self.outputs = _names("inputs", inputs), _names("outputs", outputs)
        self.arguments = self.inputs + self.outputs
        if not self.inputs or len(set(self.arguments)) != len(self.arguments):
            raise ValueError(f"inputs and outputs: got {self.arguments}, wanted distinct names and at least one input")
        self.saves = _names("saves", saves, self.arguments)
        self.constant_outputs = _names("constant_outputs", constant_outputs, self.outputs)
        self.mutates = _names("mutates", mutates, self.inputs)
        self.written_positions = tuple(map(self.inputs.index, self.mutates))
        self.integer_inputs = _names("integer_inputs", integer_inputs, self.inputs)
        self.infer, self.rule, self.backward, self.grad, self.flops, self.view = (
            infer,
            rule,
            backward,
            grad,
            flops,
            view,
        )
        self.flops_per_device = flops_per_device
        self.is_users = registry.has_every_builtin
        """A user's launchers may read any Python state, and compute in plain NumPy."""
        self.is_pure = self.is_pure or not self.is_users
        self.binds = self.is_pure
        """Whether the cpu launcher's steps depend on nothing but the plan, so that they can be noted and repeated."""
        on_cpu = _replayed_whole(cpu) if self.is_users and callable(cpu) else cpu
        self._launchers = {"cuda": cuda, "cpu": on_cpu or (numpy and _numpy_launcher(self, numpy))}
        self._users_cuda_launcher = cuda if self.is_users else None  # for `to_static`: a graph fixes what it reads
        self.plans: dict[Any, Any] = {}
        """What `apply` has worked out for each kind of call."""
        if self.is_listed:
            registry.register(self)

    def __call__(self, *inputs: Any, **attrs: Any) -> Any:
        """The output, or a tuple of them if the op has several."""
        outputs = functions.apply(self, inputs, attrs)
        return outputs[0] if len(outputs) == 1 else outputs or None

    def output_types(self, inputs: Sequence[TensorType | None], attrs: dict[str, Any]) -> list[TensorType | None]:
        """Check the arguments, and give each output's global shape and dtype."""
        if self.infer is None:
            return [inputs[0]] * len(self.outputs)
        try:
            found = self.infer(*inputs, **attrs)
        except (TypeError, ValueError) as error:
            error.args = (f"{self.name}: {error}",)
            raise
        is_bare = len(self.outputs) == 1 and len(found) == 2
        types = [found] if is_bare else list(found or ())
        if len(types) != len(self.outputs):
            raise ValueError(f"{self.name}: infer gave {found!r}, wanted a (shape, dtype) for each of {self.outputs}")
        return [each and TensorType(tuple(map(int, each[0])), np.dtype(each[1])) for each in types]

    def saved_for(self, inputs: Sequence[TensorType | None]) -> Sequence[str]:
        """Which of `saves` a call with these inputs keeps."""
        return self.saves

    def count_flops(self, inputs: Sequence[Any], outputs: Sequence[Any], attrs: dict[str, Any]) -> int:
        """For tensors of these types."""
        if self.flops:
            return int(self.flops(*inputs, **attrs))
        return max(kind.size for kind in (*inputs, *outputs) if kind is not None)

    def launcher(self, family: str) -> Launcher:
        found = self._launchers[family]
        if isinstance(found, str):
            module, function = found.split(":")
            found = self._launchers[family] = getattr(interrupts.import_module(module), function)
        if found is None:
            others = {"cpu": "'emulator' or 'cuda'", "cuda": "'cpu'"}[family]
            raise NotImplementedError(f"{self.name}: it has no {family} launcher; give it one, or use device {others}")
        return found

    def __repr__(self) -> str:
        return f"Op({self.name}: {', '.join(self.inputs)} -> {', '.join(self.outputs) or 'in place'})"


def launchers(package: str, function: str, cuda: str = "cuda") -> dict[str, Any]:
    """The `cuda` and `cpu` arguments for an op whose folder has that function in both `cuda.py` and `cpu.py`.

    `cuda` names another module for the GPU, such as "variants".
    """
    folder = package.removesuffix(".op")
    return {"cuda": f"{folder}.{cuda}:{function}", "cpu": f"{folder}.cpu:{function}"}


def _names(argument: str, names: Sequence[str], allowed: Sequence[str] | None = None) -> tuple[str, ...]:
    found = (names,) if isinstance(names, str) else tuple(names)
    if allowed is not None and not set(found) <= set(allowed):
        raise ValueError(f"{argument}: got {found}, wanted names among {allowed}")
    return found


def _replayed_whole(launcher: Launcher) -> Launcher:
    """A graph sees only the kernels that go through `ctx`, so the launcher is made one."""
    return lambda ctx, *arrays, **attrs: ctx.run(functools.partial(launcher, **attrs), ctx, *arrays)


def _numpy_launcher(op: Op, function: Callable[..., Any]) -> Launcher:
    def compute(arrays: tuple[Any, ...], attrs: dict[str, Any]) -> None:
        results = function(*arrays[: len(op.inputs)], **attrs)
        results = [results] if len(op.outputs) == 1 else results or ()
        for name, output, result in zip(op.outputs, arrays[len(op.inputs) :], results, strict=True):
            if output is None:
                continue
            if np.shape(result) != output.shape:
                raise ValueError(f"{op.name}: got local shape {np.shape(result)} for {name}, wanted {output.shape}")
            output[...] = result

    return lambda ctx, *arrays, **attrs: ctx.run(compute, arrays, attrs)
