"""The training text: reading it, cutting it into batches, and the bigram model to beat."""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

MOST_BYTES = 256 << 20
HELD_OUT_SHARE = 10  # the last tenth
# UTF-32 comes first because its little-endian mark begins with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x19]")


def opticks_path() -> Path:
    """A wheel carries the text beside this file; a checkout has it in `data`."""
    packaged = Path(__file__).with_name("opticks.txt")
    return packaged if packaged.exists() else Path(__file__).parents[2] / "data" / "opticks.txt"


def read_text(path: str | Path | None = None) -> np.ndarray:
    """A text file (by default Newton's Opticks) as UTF-8 bytes with ``\\n`` line ends, however it was saved."""
    path = opticks_path() if path is None else Path(path)
    try:
        with path.open("rb") as file:
            raw = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from error
    if len(raw) > MOST_BYTES:
        raise ValueError(f"{path} is over the limit of {MOST_BYTES >> 20} MiB")
    try:
        text = _decode(raw)
    except UnicodeDecodeError as error:
        raise ValueError(
            f"{path} is not valid {error.encoding} text at byte {error.start}; save it as UTF-8"
        ) from error
    if "\0" in text or len(_CONTROL.findall(text)) > len(text) / 100:
        raise ValueError(f"{path} holds binary data; wanted plain text in UTF-8, UTF-16 or Windows-1252")
    if not text.strip():
        raise ValueError(f"{path} is empty")
    return np.frombuffer(text.replace("\r\n", "\n").replace("\r", "\n").encode(), np.uint8)


def _decode(raw: bytes) -> str:
    for mark, encoding in _MARKS:
        if raw.startswith(mark):
            return raw.decode(encoding)
    # UTF-16 without a mark shows in the zero bytes of its spaces and Latin letters, which are all on one side.
    even, odd = raw[0::2].count(0), raw[1::2].count(0)
    if max(even, odd) > len(raw) / 100 + 10 * min(even, odd):
        return raw.decode("utf-16-be" if even > odd else "utf-16-le")
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return raw.decode("cp1252", errors="replace")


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
