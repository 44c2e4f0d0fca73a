"""Random state. It lives in device memory, so that a replayed graph draws new bits each time."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from toolkit.core.arguments import check_integer
from toolkit.core.creation import tensor
from toolkit.core.op import Op
from toolkit.core.recording import recorder
from toolkit.core.tape import setting
from toolkit.core.tensor import Tensor
from toolkit.devices import get_device
from toolkit.dtypes import int64
from toolkit.sharding import einsum_rule

CALLS = "calls."
"""In a random state, this and a device's name has the number of keys that the device has drawn."""
_WORD = 2**63  # the host generator's numbers have 128 bits, and are stored in int64 digits

_seed = 0
_host_generator = np.random.default_rng(_seed)
_states: dict[str, tuple[Tensor, Tensor]] = {}
_first_calls: dict[str, int] = {}  # for the devices that have no state yet
drawing = threading.RLock()


def seed(value: int) -> None:
    """Restart random tensors, dropout and the initial values of layers. A process starts as after ``seed(0)``."""
    _refuse_in_trace("tk.seed")
    value = check_integer("seed", value, 0, 2**63 - 1)
    _restart(value, np.random.default_rng(value), {})


def get_rng_state() -> dict[str, np.ndarray]:
    """Where random tensors, dropout and initial values have got to, as arrays that `tk.save` can write."""
    _refuse_in_trace("tk.get_rng_state")
    host = _host_generator.bit_generator.state
    numbers = (host["state"]["state"], host["state"]["inc"], host["has_uint32"], host["uinteger"])
    digits = [[number // _WORD**place % _WORD for place in range(3)] for number in numbers]
    calls = _first_calls | {name: state.tolist()[1] for name, (state, _) in _states.items() if name != "meta"}
    if isinstance(source := key_source.get(), KeysAhead):
        calls = {name: count - source.unused(name) for name, count in calls.items()}
    named = {"seed": [_seed], "initial_values": digits, **{CALLS + name: [count] for name, count in calls.items()}}
    return {name: np.array(values, int64) for name, values in named.items()}


def set_rng_state(state: Mapping[str, Any]) -> None:
    """Go on from a state that `get_rng_state` gave, in this process or another."""
    _refuse_in_trace("tk.set_rng_state")
    generator = np.random.default_rng()
    try:
        lists = {name: np.asarray(values).tolist() for name, values in state.items()}
        value = check_integer("seed", lists.pop("seed")[0], 0, 2**63 - 1)
        numbers = [sum(digit * _WORD**place for place, digit in enumerate(row)) for row in lists.pop("initial_values")]
        host = {"state": {"state": numbers[0], "inc": numbers[1]}, "has_uint32": numbers[2], "uinteger": numbers[3]}
        generator.bit_generator.state = {**generator.bit_generator.state, **host}
        calls = {name.split(CALLS)[1]: check_integer(name, count, 0) for name, (count,) in lists.items()}
    except (AttributeError, LookupError, OverflowError, TypeError, ValueError) as error:
        raise ValueError(f"state: wanted what tk.get_rng_state() returns ({error!r})") from error
    _restart(value, generator, calls)


def _refuse_in_trace(function: str) -> None:
    if tracing := recorder.get():
        tracing.refuse(f"calls {function}", "Call it outside")


def _restart(value: int, generator: np.random.Generator, calls: dict[str, int]) -> None:
    global _seed, _first_calls
    _seed, _first_calls = value, calls
    _host_generator.bit_generator.state = generator.bit_generator.state
    for name, (state, _) in _states.items():
        state.copy_(np.array([value, calls.get(name, 0)], int64))


def host_generator() -> np.random.Generator:
    """The generator for initial values, which are drawn on the host so that no device or mesh changes them."""
    return _host_generator


def _advance(ctx: Any, state: Any, increment: Any, key: Any) -> None:
    ctx.device.copy_whole(key, state)
    ctx.device.accumulate(state, increment)


random_key_op = Op(
    "random_key",
    inputs=("state", "increment"),
    outputs=("key",),
    cuda=_advance,
    cpu=_advance,
    rule=einsum_rule("1,1->1"),
    mutates=("state",),
    integer_inputs=("state", "increment"),
)


def random_key(device: str | None = None) -> Tensor:
    """The next key for a random op of your own: an int64 tensor of (seed, call), which `tk.kernel.philox` takes."""
    return draw_key(get_device(device).name)


def draw_key(device: str, fixed_seed: int | None = None) -> Tensor:
    """The (seed, call) pair for one random op. With `fixed_seed`, every call gets the same."""
    if fixed_seed is not None:
        return tensor([check_integer("seed", fixed_seed, -(2**63), 2**63 - 1), 0], int64, device)
    return key_source.get()(device)


def state_of(device: str) -> tuple[Tensor, Tensor]:
    """The inputs of `random_key_op`. Hold `drawing` while they are made and used."""
    if device not in _states:
        with setting(recorder, None):  # the state outlives any trace
            start = [_seed, _first_calls.get(device, 0)]
            _states[device] = (tensor(start, int64, device), tensor([0, 1], int64, device))
    return _states[device]


def next_key(device: str) -> Tensor:
    with drawing:
        return random_key_op(*state_of(device))


class KeysAhead:
    """A `key_source` with keys that have just been drawn. They count only until something else changes the state."""

    def __init__(self, device: str, keys: Sequence[Tensor]) -> None:
        self._device, self._keys, self._tracing = device, list(reversed(keys)), recorder.get()
        self._writes = state_of(device)[0]._version.writes

    def unused(self, device: str) -> int:
        is_current = device == self._device and state_of(device)[0]._version.writes == self._writes
        return len(self._keys) if is_current else 0

    def __call__(self, device: str) -> Tensor:
        return self._keys.pop() if self.unused(device) and recorder.get() is self._tracing else next_key(device)


key_source: ContextVar[Callable[[str], Tensor]] = ContextVar("key_source", default=next_key)
"""Where keys come from. The checks set it, so that every run of an op draws the same."""
