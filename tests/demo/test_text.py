import codecs

import numpy as np
import pytest

from toolkit.demo import text

SAMPLE = "Naïve “light” costs 5 €.\nSecond line\n" * 30


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        *((b"", name) for name in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
    ],
)
def test_any_way_of_saving_gives_the_same_bytes(tmp_path, mark, encoding, line_end):
    (tmp_path / "text").write_bytes(mark + SAMPLE.replace("\n", line_end).encode(encoding))
    assert text.read_text(tmp_path / "text").tobytes() == SAMPLE.encode()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (codecs.BOM_UTF8 + b" \r\n", "is empty"),
        (b"Too few words.", "too short: it has 14 bytes, and the demo needs at least 650"),
        (np.random.default_rng(0).bytes(5000), "binary data"),
        (SAMPLE.encode("utf-16")[:-1], "not valid utf-16"),
    ],
    ids=["empty", "blank", "short", "binary", "cut"],
)
def test_an_unusable_file_says_why(tmp_path, content, message):
    (tmp_path / "text").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        text.split_text(text.read_text(tmp_path / "text"), 64)


def test_the_shortest_text_fills_a_batch_and_a_held_out_sequence():
    training, held_out = text.split_text(np.arange(650).astype(np.uint8), 64)
    for ids, labels in (next(text.random_batches(training, 3, 64)), text.even_sample(held_out, 512, 64)):
        assert ids.shape[1] == 64
        np.testing.assert_array_equal((ids + 1) % 256, labels)


def test_the_bigram_loss_is_the_entropy_of_a_coin_for_coin_flips():
    training, held_out = text.split_text(np.random.default_rng(0).integers(2, size=50_000, dtype=np.uint8), 64)
    assert text.bigram_loss(training, *text.even_sample(held_out, 50, 64)) == pytest.approx(np.log(2), abs=0.005)


def test_opticks_starts_at_its_title():
    assert text.read_text().tobytes().startswith(b"OPTICKS:")
