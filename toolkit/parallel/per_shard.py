"""`shard_map`: code that sees one device's pieces, and asks for its own collectives.

The function runs once. Its tensors have the local shapes, and know along which mesh axes they vary between devices.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from toolkit.core.apply import on_vary
from toolkit.core.creation import as_tensors, shard
from toolkit.core.random import key_source
from toolkit.core.reshard import onto, relabelled
from toolkit.core.tape import record, setting
from toolkit.core.tensor import Tensor, Version
from toolkit.dtypes import int64
from toolkit.parallel.shards import to_global, to_local
from toolkit.program.trees import AnyArray, flatten, unflatten
from toolkit.program.wrapper import Wrapper
from toolkit.sharding import Mesh, Partial, Replicate, Shard, Spec
from toolkit.sharding.mesh import common_mesh
from toolkit.sharding.placements import Placement
from toolkit.sharding.spec import replicated

Named = Mapping[str, Placement]


class MissingSumError(ValueError):
    """A result that should be the same on all devices is not."""


@dataclass
class Scope:
    """What the collectives know of the `shard_map` that is running."""

    mesh: Mesh
    axes: tuple[str, ...]
    device: str
    keys: set[Version] = field(default_factory=set)

    def counting(self, axis: str, values: np.ndarray) -> Tensor:
        """Device i along the axis gets ``values[i]``."""
        whole = [Shard(0) if name == axis else Replicate() for name in self.mesh.axis_names]
        local = to_local(shard(values, self.mesh, whole, self.device), {self.mesh.dim(axis): Shard(0)}, "shard_map")
        return local.reshape(values.shape[1:])

    def own_key(self, value: Tensor, spec: Spec) -> Tensor:
        """A random op on what varies gets another seed on each device, or every shard would have the same mask."""
        for dim in spec.varying if value._version in self.keys else ():
            axis = spec.mesh.axis_names[dim]
            step = pow(2654435761, self.mesh.root.dim(axis) + 2, 2**47)
            with setting(on_vary, None):
                value = value + self.counting(axis, np.outer(range(spec.mesh.shape[dim]), [step, 0]).astype(int64))
        return value


scope: ContextVar[Scope | None] = ContextVar("shard_map", default=None)
on_one_device: ContextVar[list[Mesh] | None] = ContextVar("on_one_device", default=None)
"""For `check_rule`: every mesh axis then has size 1, and the list receives the meshes that were replaced."""


class ShardMapped(Wrapper):
    """What `shard_map` returns."""

    _untraced = ("name",)

    def __init__(self, function: Callable[..., Any], mesh: Mesh, in_placements: Any, out_placements: Any) -> None:
        super().__init__(function)
        if not isinstance(mesh, Mesh):
            raise TypeError(f"mesh: got {mesh!r}, wanted a tk.Mesh")
        inputs, outputs = _parsed("in_placements", in_placements, mesh), _parsed("out_placements", out_placements, mesh)
        if any(isinstance(each, Partial) for named in inputs if named for each in named.values()):
            raise ValueError("in_placements: got Partial, whose terms are arbitrary; wanted Shard(axis) or Replicate()")
        if any(each == Partial("max") for named in outputs if named for each in named.values()):
            raise ValueError("out_placements: got Partial('max'); use tk.collectives.pmax, and Replicate()")
        vars(self).update(_mesh=mesh, _inputs=inputs, _outputs=outputs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) != len(self._inputs):
            raise TypeError(
                f"{self.name}: got {len(args)} positional arguments, and in_placements for {len(self._inputs)}"
            )
        leaves: list[list[Any]] = [[] for _ in args]
        layouts = [
            flatten(arg, own, AnyArray if named else ())
            for arg, own, named in zip(args, leaves, self._inputs, strict=True)
        ]
        for index, own in enumerate(leaves):
            if self._inputs[index] and not own:
                raise TypeError(
                    f"{self.name}: argument {index} has placements, but no tensor; give None in their place"
                )
        tensors = as_tensors(*(each for own in leaves for each in own))
        mesh, outer = self._mesh_for(tensors), scope.get()
        if outer and set(outer.axes) & set(self._mesh.axis_names):
            raise ValueError(f"{self.name}: it is called inside a shard_map over the same mesh axis")
        given = iter(tensors)
        local = [
            unflatten(layout, iter([self._entered(next(given), mesh, named) for _ in own]))
            for layout, own, named in zip(layouts, leaves, self._inputs, strict=True)
        ]
        device = tensors[0].device if tensors else as_tensors(0)[0].device
        own_scope = Scope(mesh, (*(outer.axes if outer else ()), *self._mesh.axis_names), device)
        draw = key_source.get()

        def noted(device: str) -> Tensor:
            own_scope.keys.add((key := draw(device))._version)
            return key

        with setting(scope, own_scope), setting(key_source, noted), setting(on_vary, own_scope.own_key):
            result = self.__wrapped__(*local, **kwargs)
        return self._results(result, mesh)

    def _mesh_for(self, tensors: Sequence[Tensor]) -> Mesh:
        if (replaced := on_one_device.get()) is not None:
            replaced.append(self._mesh)
            return Mesh(dict.fromkeys(self._mesh.root.axis_names, 1))
        meshes = {each.mesh for each in tensors if each.mesh}
        if (mesh := common_mesh([self._mesh, *meshes])) is None:
            raise ValueError(f"{self.name}: got tensors on {', '.join(map(repr, meshes))}, wanted them on {self._mesh}")
        return mesh

    def _entered(self, x: Tensor, mesh: Mesh, named: Any) -> Tensor:
        x = onto(x, mesh, "shard_map", "the function runs there")
        return to_local(x, {mesh.dim(axis): each for axis, each in named.items()}, "shard_map")

    def _results(self, result: Any, mesh: Mesh) -> Any:
        is_single = len(self._outputs) == 1 and not (isinstance(result, list | tuple) and len(result) == 1)
        results = [result] if is_single else result
        if not isinstance(results, list | tuple) or len(results) != len(self._outputs):
            count = len(results) if isinstance(results, list | tuple) else 1
            raise ValueError(f"{self.name}: it gave {count} results, and has out_placements for {len(self._outputs)}")
        found = []
        for index, (each, named) in enumerate(zip(results, self._outputs, strict=True)):
            tensors: list[Tensor] = []
            layout = flatten(each, tensors)
            found.append(unflatten(layout, iter([self._left(x, mesh, named, index) for x in tensors])))
        return found[0] if is_single else tuple(found)

    def _left(self, x: Tensor, mesh: Mesh, named: Named | None, index: int) -> Tensor:
        x = onto(x, common_mesh([mesh, x.mesh or mesh]) or mesh, "shard_map", "the function runs there")
        mesh = x.spec.mesh
        wanted = {mesh.dim(axis): (named or {}).get(axis, Replicate()) for axis in self._mesh.axis_names}
        for dim in (dim for dim in x.spec.varying if wanted.get(dim) == Replicate()):
            if mesh.shape[dim] > 1:
                axis = mesh.axis_names[dim]
                raise MissingSumError(
                    f"{self.name}: result {index} differs between the devices along {axis!r}, but out_placements has "
                    f"Replicate() there. Is a sum missing? Use tk.collectives.psum(x, {axis!r}), or say Partial()"
                )
            wanted[dim] = Partial()
        x = to_global(x, wanted, "shard_map")
        if on_one_device.get() is None:
            return x
        plain, spec = relabelled(x, replicated(x.shape)), x.spec.reduced()
        record("shard_map", [x], [plain], lambda grad: [relabelled(grad, spec)])
        return plain


def _parsed(argument: str, given: Any, mesh: Mesh) -> list[Named | None]:
    """An entry for each value. One value may also be given by itself."""

    def is_entry(each: Any) -> bool:
        return isinstance(each, Mapping) or (
            isinstance(each, list | tuple) and bool(each) and all(isinstance(p, Placement) for p in each)
        )

    entries = [given] if is_entry(given) or not isinstance(given, list | tuple) else given
    return list(map(functools.partial(_named, argument, mesh), entries))


def _named(argument: str, mesh: Mesh, entry: Any) -> Named | None:
    if entry is None:
        return None
    if isinstance(entry, Placement):
        entry = [entry]
    if isinstance(entry, list | tuple) and len(entry) == mesh.ndim:
        entry = dict(zip(mesh.axis_names, entry, strict=True))
    if not isinstance(entry, Mapping) or not all(isinstance(each, Placement) for each in entry.values()):
        raise ValueError(
            f"{argument}: got {entry!r} for one value, wanted a list with a placement for each axis of {mesh}, "
            "a dict of them by axis, or None"
        )
    return dict.fromkeys(mesh.axis_names, Replicate()) | {
        mesh.axis_names[mesh.dim(axis)]: each for axis, each in entry.items()
    }


def shard_map(function: Callable[..., Any], mesh: Mesh, in_placements: Any, out_placements: Any) -> Any:
    """A function of global tensors that runs `function` on each device's pieces. It is differentiable, and traces.

    `in_placements` has an entry for each positional argument, and `out_placements` one for each result: a placement for
    each mesh axis, a dict of them by axis, or None for what is passed on as it is. Shards must be of one size.
    Use `tk.collectives` inside. On a submesh, the inputs' other axes go on being handled by the ops' rules.
    """
    return ShardMapped(function, mesh, in_placements, out_placements)
