"""The ops by name, for `tk.rule` and the checks."""

from __future__ import annotations

import difflib
import warnings
from typing import Any

from toolkit.comm.ledger import public_names

ops: dict[str, Any] = {}
_namesakes: dict[str, Any] = {}  # users' ops that have a built-in one's name
_FIRST_RELEASE = """
    accumulate adamw add assign attention attention_grad bias_dropout_residual bias_dropout_residual_grad broadcast
    cast clip_to_norm clone concatenate count_step cross_entropy cross_entropy_grad divide dropout embedding
    embedding_grad equal exp exp_grad fast_ln fast_ln_grad gelu gelu_grad layer_norm layer_norm_grad log log_grad
    matmul max merge_rows moe_aux_loss moe_aux_loss_grad moe_combine moe_combine_grad moe_gate_dispatch
    moe_gate_dispatch_grad multiply packed_attention packed_attention_grad power power_grad random_key relu relu_grad
    reshape rows_to_dense select_rows sgd slice slice_grad softmax softmax_grad sparse_adamw sparse_sgd sqrt sqrt_grad
    subtract sum sum_of_squares tanh tanh_grad transpose
""".split()  # noqa: SIM905
"""Any other name was once free, so a program that gives it to an op of its own, such as "rms_norm", finds that op."""
has_every_builtin = False
"""Set once `toolkit.ops` is imported. Any later op is a user's."""


def register(op: Any) -> None:
    """A user's op replaces their earlier one of that name, as when a notebook cell is run again, but none of ours."""
    if op.name in ops and not ops[op.name].is_users:
        _namesakes[op.name] = op
        public_names.pop(op.name, None)  # or theirs would be shown under another name
    else:
        ops[op.name] = op


def is_users(name: str) -> bool:
    return name in _namesakes or (name in ops and ops[name].is_users)


def find(name: str) -> Any:
    if name not in ops:
        nearest = ", ".join(difflib.get_close_matches(str(name), sorted(ops), n=5, cutoff=0))
        raise ValueError(
            f"name: got {name!r}, wanted one of the ops, such as {nearest}. A function that is made of several ops "
            "has no rule of its own: pass it to tk.check_rule, or print its program from tk.to_static"
        )
    if name in _namesakes and name not in _FIRST_RELEASE:
        return _namesakes[name]
    if name in _namesakes:
        warnings.warn(
            f"name: {name!r} means the built-in op; for your own of that name, pass the op itself", stacklevel=3
        )
    return ops[name]
