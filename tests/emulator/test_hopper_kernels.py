"""Tensor maps as the arguments of a Numba kernel, and errors on its Python lines."""

import numpy as np
import pytest
from llvmlite import ir
from numba import cuda, types
from numba.cuda.extending import intrinsic

from tests.emulator.hopper_fixtures import HOPPER
from tests.emulator.snippets import fails_at
from toolkit.emulator import TensorMap, launch

I32, I64 = ir.IntType(32), ir.IntType(64)


@intrinsic
def store_box(context, tensor_map, tile, row):
    def emit(context, builder, signature, values):
        data = context.make_array(tile)(context, builder, values[1]).data
        text = (
            "{ .reg .b64 %box; cvta.to.shared.u64 %box, $1; "
            "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [$0, {0, $2}], [%box]; "
            "cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0; }"
        )
        operands = [values[0], builder.ptrtoint(data, I64), builder.trunc(values[2], I32)]
        builder.asm(ir.FunctionType(ir.VoidType(), [I64, I64, I32]), text, "l,l,r,~{memory}", operands, True)

    return types.void(tensor_map, tile, types.int64), emit


@intrinsic
def proxy_fence(context):
    def emit(context, builder, signature, values):
        builder.asm(ir.FunctionType(ir.VoidType(), []), "fence.proxy.async;", "~{memory}", [], True)

    return types.void(), emit


@cuda.jit
def fill(first, maps, has_fence):
    tile = cuda.shared.array(32, np.int32, alignment=128)
    tile[cuda.threadIdx.x] = first + cuda.threadIdx.x
    if has_fence:
        proxy_fence()
    cuda.syncthreads()
    if cuda.threadIdx.x == 0:
        store_box(maps[0], tile, 0)  # store
        store_box(maps[1], tile, 1)


def test_tensor_maps_among_other_arguments():
    x, y = np.zeros((4, 8), np.int32), np.zeros((3, 4), np.int32)
    for box in (4, 8), (2, 16):  # each has its own type
        x[:] = 0
        launch(
            fill, 1, 32, np.int8(5), (TensorMap(x, box, 0), TensorMap(y, (8, 4), 0)), True, compute_capability=HOPPER
        )
        np.testing.assert_array_equal(x[: box[0]], 5 + np.arange(32).reshape(box)[:, :8])
    np.testing.assert_array_equal(y.ravel(), [0, 0, 0, 0, *range(5, 13)])

    maps = TensorMap(x, (4, 8), 0), TensorMap(y, (8, 4), 0)
    with fails_at(fill, "store", "missing proxy fence"):
        launch(fill, 1, 32, np.int8(5), maps, False, compute_capability=HOPPER)
    with pytest.raises(RuntimeError, match="needs sm_90 or later, and the launch is for sm_80"):
        launch(fill, 1, 32, np.int8(5), maps, True)
