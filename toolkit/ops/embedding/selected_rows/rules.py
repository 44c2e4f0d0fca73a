"""Any slot may name any row, so the slots are gathered: that moves the rows touched, and never the table."""

from __future__ import annotations

from typing import Any

from toolkit.sharding import Spec, einsum_rule
from toolkit.sharding.notation import WHOLE, Notation

select = einsum_rule("...->...")


@einsum_rule
def merge(ids: Spec, value: Spec, **attrs: Any) -> Notation:
    slots = WHOLE * ids.ndim
    return Notation(f"{slots},{slots}h->1,1h", unsummed="h")


@einsum_rule
def to_dense(rows: Spec, value: Spec, *, row_axes: tuple[int, ...] = (), **attrs: Any) -> Notation:
    return Notation("1,1h->vh", prefer=tuple((dim, "v") for dim in row_axes))
