"""A row of the op table: a call, what it should give, and inputs to try it on."""

import numpy as np

import toolkit as tk
from tests.bounded import HALVES, Bounded, exact
from tests.support import FLOATS, assert_close, leaves, normal, rounding_noise
from toolkit.dtypes import DTYPES

SEED = 1  # the toolkit is seeded with this before each call of a row
EVERY_FLOAT = (tk.float32, tk.bfloat16, tk.float16, tk.float64)
EVERY_DTYPE = (*EVERY_FLOAT, *(each for each in DTYPES if each not in FLOATS))
_STEP = 2.0**-8


class Row:
    """``Row("sigmoid", lambda lib, x: lib.sigmoid(x), special.expit, (4, 6))``

    function
        Takes `tk` or `torch`, then tensors. Gives a tensor or a tuple of them.
    reference
        The same in NumPy. It gets `Bounded` arrays, which know their gradients and their rounding. An integer or
        boolean output is a plain array, and must match in dtype too. With None, only the rules are checked.
    inputs
        A shape stands for seeded values in the dtype under test. An array of floats is converted to that dtype.
        Any other array, such as ids or a mask, is passed as it is. No input may lead to a NaN.
    torch
        The function, where PyTorch spells it differently; False if it has none.
    dtypes
        Those that the op takes. The quick tests use the first.
    exact
        Nothing rounds: the op moves, picks, compares, or adds up products. Shapes then stand for small whole numbers,
        with ties; the reference gets plain arrays; and everything must be equal. `distinct` makes inputs with no ties.
    stepwise
        The function is several ops, so each step of the reference is rounded to the dtype.
    casts
        An output of floats may have another dtype than the inputs.
    grad
        False if no output has a gradient. Otherwise each output of floats must have one.
    """

    def __init__(
        self,
        name,
        function,
        reference,
        *inputs,
        torch=None,
        dtypes=EVERY_FLOAT,
        exact=False,
        stepwise=False,
        casts=False,
        grad=True,
    ):
        self.name, self.function, self.reference, self.inputs = name, function, reference, inputs
        self.torch = function if torch is None else torch
        self.dtypes, self.exact, self.stepwise, self.casts, self.grad = dtypes, exact, stepwise, casts, grad

    def __repr__(self):
        return f"Row({self.name!r})"

    def __call__(self, *tensors):
        return self.function(tk, *tensors)

    def arrays(self, dtype):
        def made(seed, given):
            if isinstance(given, tuple):
                return self._draw(given, dtype, seed)
            return given.astype(dtype) if given.dtype in FLOATS else given

        return [made(*each) for each in enumerate(self.inputs)]

    def output_gradient(self, out):
        return self._draw(out.shape, out.dtype, seed=99)

    def _draw(self, shape, dtype, seed):
        if dtype in FLOATS and not self.exact:
            return normal(*shape, dtype=dtype, seed=seed)
        largest = 2 if dtype in HALVES else 9  # so that sums of products stay exact
        return np.asarray(np.random.default_rng([seed, *shape]).integers(-largest, largest + 1, shape)).astype(dtype)

    def differentiated(self, values):
        """The positions of the inputs or outputs that have gradients."""
        return [index for index, each in enumerate(values) if self.grad and each.dtype in FLOATS]

    def run(self, arrays, device, function=None, tensors=leaves, out_grads=None):
        """The outputs, by "out0" and so on, and for each of them alone the inputs' gradients, by "d out0 / d in0"."""

        def call():
            tk.seed(SEED)
            inputs = tensors(arrays, device)
            return inputs, as_list((function or self)(*inputs))

        inputs, outputs = call()
        results = {f"out{index}": out for index, out in enumerate(outputs)}
        for count, index in enumerate(self.differentiated(outputs)):
            if count:
                inputs, outputs = call()
            outputs[index].backward(out_grads[index] if out_grads else self.output_gradient(outputs[index]))
            for position in self.differentiated(arrays):
                x = inputs[position]
                grad = tk.zeros_like(x) if x.grad is None else x.grad
                assert not isinstance(x.grad, tk.Tensor) or (grad.spec, grad.dtype) == (x.spec, x.dtype)
                results[f"d out{index} / d in{position}"] = grad if isinstance(grad, tk.Tensor) else grad.to_dense()
        return results

    def noise(self, arrays, found):
        """The `rounding_noise` in what `run` gave, from the inputs and from the outputs' gradients."""
        out_grads = [self.output_gradient(each) for key, each in found.items() if key.startswith("out")]

        def run(*values):
            return self.run(values[: len(arrays)], "cpu", out_grads=values[len(arrays) :]).values()

        return dict(zip(found, rounding_noise(run, *arrays, *out_grads), strict=True))

    def expected(self, arrays, found):
        """What `run` should have given. `found`, what it gave, only sets the dtypes of the outputs' gradients."""
        outputs = self._reference(arrays)[1]
        results = {f"out{index}": out for index, out in enumerate(outputs)}
        gradients = self._differences if self.exact else self._analytic_gradients
        for index in self.differentiated(outputs):
            for position, grad in gradients(arrays, index, self.output_gradient(found[f"out{index}"])):
                results[f"d out{index} / d in{position}"] = grad
        return results

    def _reference(self, arrays):
        wrap = exact if self.exact else lambda x: Bounded(x, stepwise=self.stepwise, requires_grad=True)
        inputs = [wrap(each) if each.dtype in FLOATS else each for each in arrays]
        outputs = as_list(self.reference(*inputs))
        return inputs, [each if isinstance(each, Bounded) else np.array(each) for each in outputs]

    def _analytic_gradients(self, arrays, index, out_grad):
        inputs, outputs = self._reference(arrays)
        outputs[index].backward(out_grad)
        for position in self.differentiated(arrays):
            x = inputs[position]
            yield position, np.zeros(x.shape) if x.grad is None else x.grad

    def _differences(self, arrays, index, out_grad):
        """Central differences are exact for such a function, and share a gradient evenly between two that tie."""
        inputs = self._reference(arrays)[0]
        for position in self.differentiated(arrays):
            x, grad = inputs[position], np.zeros(arrays[position].shape)
            for element in np.ndindex(x.shape):
                centre, sides = x[element], []
                for step in (_STEP, -_STEP):
                    x[element] = centre + step
                    sides.append(exact(as_list(self.reference(*inputs))[index]))
                x[element] = centre
                moved = sides[0] != sides[1]  # not where an infinity was filled in
                grad[element] = (sides[0][moved] - sides[1][moved]) @ exact(out_grad)[moved] / (2 * _STEP)
            yield position, grad

    def assert_matches(self, found, expected, noise=None):
        assert list(found) == list(expected)
        for name, got in found.items():
            try:
                if got.dtype not in FLOATS:
                    np.testing.assert_array_equal(got.numpy(), np.asarray(expected[name]), strict=True)
                elif self.exact:
                    assert_close(got, expected[name], tolerance=0)
                else:
                    assert_close(got, expected[name], noise=noise[name] if noise else 0)
            except AssertionError as error:
                error.add_note(f"in {name} of {self}")
                raise


def as_list(outputs):
    return list(outputs) if isinstance(outputs, tuple | list) else [outputs]


def positive(*shape, seed=0):
    return np.abs(normal(*shape, seed=seed)) + 0.5


def distinct(*shape, seed=0):
    """Whole numbers around zero, no two alike. Every dtype of floats holds up to 512 of them exactly."""
    size = int(np.prod(shape))
    return (np.random.default_rng([seed, *shape]).permutation(size) - size // 2).reshape(shape).astype(np.float64)
