"""The training text: reading it, cutting it into batches, and the bigram model to beat."""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from charset_normalizer.utils import identify_sig_or_bom

MAX_BYTES = 256 << 20
HELD_OUT_SHARE = 10  # the last tenth
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x19]")
_NAME_THE_ENCODING = "name its encoding with --encoding, such as cp1252, cp1251 or utf-16-le"


def opticks_path() -> Path:
    """A wheel carries the text beside this file; a checkout has it in `data`."""
    packaged = Path(__file__).with_name("opticks.txt")
    return packaged if packaged.exists() else Path(__file__).parents[2] / "data" / "opticks.txt"


def read_text(path: str | Path | None = None, encoding: str | None = None) -> np.ndarray:
    """A text file (by default Newton's Opticks) as UTF-8 bytes with ``\\n`` line ends.

    With no `encoding` it is UTF-8, or what its byte order mark says: a guess among the others could garble it.
    """
    path = opticks_path() if path is None else Path(path)
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from error
    if len(raw) > MAX_BYTES:
        raise ValueError(f"{path} is over the limit of {MAX_BYTES >> 20} MiB")
    decoder = _decoder(encoding if encoding is not None else identify_sig_or_bom(raw)[0] or "utf-8")
    try:
        text = decoder.decode(raw, final=False)  # half a character at the end of a cut file is left out
    except UnicodeError as error:
        raise ValueError(
            f"cannot read {path} as text: {error}; unless it is cut there, {_NAME_THE_ENCODING}"
        ) from error
    if "\0" in text or len(_CONTROL.findall(text)) > len(text) / 100:
        raise ValueError(f"{path} holds binary data; if it is text, {_NAME_THE_ENCODING}")
    text = text.replace("\N{BYTE ORDER MARK}", "").replace("\r\n", "\n").replace("\r", "\n")
    if not text.strip():
        raise ValueError(f"{path} is empty")
    return np.frombuffer(text.encode(), np.uint8)


def _decoder(encoding: str) -> codecs.IncrementalDecoder:
    try:
        "".encode(encoding)  # unlike a look-up, it refuses codecs such as base64
    except LookupError as error:
        raise ValueError(f"--encoding: got {encoding!r}, wanted a text encoding such as utf-8 or cp1251") from error
    return codecs.getincrementaldecoder(encoding)()


def split_text(data: np.ndarray, context: int) -> tuple[np.ndarray, np.ndarray]:
    """The part to train on, and the held-out end, which must fill at least one sequence."""
    least = HELD_OUT_SHARE * (context + 1)
    if len(data) < least:
        raise ValueError(f"the text is too short: it has {len(data):,} bytes, and the demo needs at least {least:,}")
    cut = len(data) - len(data) // HELD_OUT_SHARE
    return data[:cut], data[cut:]


def _sequences(data: np.ndarray, starts: np.ndarray, context: int) -> tuple[np.ndarray, np.ndarray]:
    windows = data[starts[:, None] + np.arange(context + 1)].astype(np.int32)
    return windows[:, :-1], windows[:, 1:]


def random_batches(
    data: np.ndarray, batch: int, context: int, seed: int = 0
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Endless pairs of ids and labels, each [batch, context]; a label is the byte after its id."""
    generator = np.random.default_rng(seed)
    while True:
        yield _sequences(data, generator.integers(len(data) - context, size=batch), context)


def even_sample(data: np.ndarray, count: int, context: int) -> tuple[np.ndarray, np.ndarray]:
    """Up to `count` sequences that do not overlap, evenly spread over `data`."""
    count = min(count, (len(data) - 1) // context)
    return _sequences(data, np.arange(count) * ((len(data) - 1) // count), context)


def bigram_loss(training: np.ndarray, ids: np.ndarray, labels: np.ndarray) -> float:
    """Nats a byte for a model that counts which byte follows which, with the smoothing that suits it best."""
    counts = np.bincount(training[:-1].astype(np.uint16) << 8 | training[1:], minlength=256 * 256).reshape(256, 256)

    def loss(prior: float) -> float:
        return -np.log((counts[ids, labels] + prior) / (counts.sum(axis=1)[ids] + 256 * prior)).mean()

    return float(min(map(loss, (1, 0.1, 0.01, 0.001))))


def printable(sample: str) -> str:
    """A model can emit anything, and a terminal would obey the control characters."""
    return "".join(char if char.isprintable() or char in "\n\t" else "?" for char in sample)
