"""Carries out an uneven all-to-all. Its sizes are data, so the host reads the counts first, also in a graph."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from toolkit.comm import communicator, ledger
from toolkit.core.recording import recorder, replay_log
from toolkit.core.reshard import move
from toolkit.core.tape import phase, record
from toolkit.core.tensor import Tensor
from toolkit.devices.arrays import Array
from toolkit.sharding.exchange import Exchange

_REASONS = {False: "routed rows go to their experts", True: "routed rows return from their experts"}


def exchange_rows(rows: Tensor, counts: Tensor, route: Exchange, is_return: bool, op: str) -> Tensor:
    """`counts` [groups, experts] is replicated. The gradient makes the trip the other way."""
    route = route.carrying(rows.spec, is_return)
    rows = move(rows, route.source, op, "each device sends whole rows of its own group")
    moved = take_exchange(route, ledger.Cause(op, phase.get(), _REASONS[is_return]), rows, counts)
    record("exchange", [rows], [moved], lambda grad: [exchange_rows(grad, counts, route, not is_return, op)])
    return moved


def take_exchange(route: Exchange, cause: ledger.Cause, rows: Tensor, counts: Tensor) -> Tensor:
    moved, cause = Tensor(route.target, rows.dtype, rows._device, []), cause.here()
    if tracing := recorder.get():
        tracing.exchange(route, cause, rows, counts, moved)
    elif rows._pieces:
        moved._pieces, sent = send_rows(route, rows, counts)
        ledger.record_uneven(route, sent, cause)
    else:
        ledger.record(route, route.bytes_sent(rows.dtype.itemsize, rows.dtype.itemsize), cause)
    if log := replay_log.get():
        log.add(
            lambda *again: [take_exchange(route, cause._replace(phase=phase.get()), *again)],
            [rows, counts],
            [moved],
            (),
        )
    return moved


def send_rows(route: Exchange, rows: Tensor, counts: Tensor) -> tuple[Sequence[Array], np.ndarray]:
    """The new pieces, and the bytes from each rank to each member of its group."""
    link, device = communicator(rows.spec.mesh), rows._device
    link.agree(f"uneven all_to_all of {rows.dtype} {route.source} to {route.target}", device)
    table = device.download(counts._pieces[0])
    sent = route.rows_sent(table) * rows.shape[-1] * rows.dtype.itemsize
    return link.exchange_rows(route, device, dict(zip(link.ranks, rows._pieces, strict=True)), table), sent
