"""Every row of tests/ops/table against PyTorch: its dtypes, and its values and gradients as computed in float64."""

import numpy as np
import pytest

from tests.bounded import Bounded, exact
from tests.ops import table
from tests.ops.row import as_list
from tests.support import FLOATS

pytestmark = pytest.mark.slow
ROWS = {name: row for name, row in table.load().items() if row.reference and row.torch}


def in_torch(torch, row, arrays, widen):
    def converted(array):
        if array.dtype not in FLOATS:
            return torch.tensor(array)
        dtype = torch.float64 if widen else getattr(torch, array.dtype.name)
        return torch.tensor(exact(array), dtype=dtype, requires_grad=True)

    inputs = list(map(converted, arrays))
    return inputs, as_list(row.torch(torch, *inputs))


@pytest.mark.parametrize(("name", "dtype"), [(name, each) for name in ROWS for each in ROWS[name].dtypes], ids=str)
def test_values_dtypes_and_gradients(torch, name, dtype):
    row = ROWS[name]
    arrays = row.arrays(dtype)
    found = row.run(arrays, "cpu")
    ours = [each for key, each in found.items() if key.startswith("out")]
    dtypes = [str(each.dtype) for each in in_torch(torch, row, arrays, widen=False)[1]]
    assert [f"torch.{each.dtype.name}" for each in ours] == dtypes

    inputs, outputs = in_torch(torch, row, arrays, widen=True)
    theirs = {f"out{index}": out.detach().numpy() for index, out in enumerate(outputs)}
    for index in row.differentiated(ours):
        out_grad = torch.tensor(exact(row.output_gradient(ours[index])), dtype=outputs[index].dtype)
        for position in row.differentiated(arrays):
            (grad,) = torch.autograd.grad(outputs[index], inputs[position], out_grad, True, materialize_grads=True)
            theirs[f"d out{index} / d in{position}"] = grad.numpy()

    # The reference says how much rounding is right. In float64, PyTorch's counts as much as ours.
    share = 2 if dtype == np.float64 else 1
    for key, each in row.expected(arrays, found).items():
        if isinstance(each, Bounded):
            theirs[key] = Bounded(theirs[key], share * each.variance)
    row.assert_matches(found, theirs)
