"""Reads a config.json. Whatever a family does not read is refused by name, unless it cannot change the model."""

from __future__ import annotations

import fnmatch
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from toolkit.core.arguments import check_integer, check_number
from toolkit.nn.loading import some
from toolkit.ops.attention.rope.frequencies import checked_scaling

# Where a file came from, how transformers should run it, its tokenizer, its other heads, and defaults for generation.
_HARMLESS = """
    _* architectures auto_map model_type name_or_path transformers_version transformers.js_config unsloth_*
    is_llama_config dtype torch_dtype use_cache attn_implementation experts_implementation gradient_checkpointing
    pretraining_tp ep_size output_attentions output_hidden_states return_dict chunk_size_feed_forward torchscript
    use_bfloat16 tf_legacy_loss *_token_id *_token_ids tokenizer_class id2label label2id num_labels problem_type
    finetuning_task summary_* task_specific_params tie_encoder_decoder max_length min_length do_sample early_stopping
    num_beams num_beam_groups diversity_penalty temperature top_k top_p typical_p repetition_penalty length_penalty
    *no_repeat_ngram_size num_return_sequences output_scores return_dict_in_generate remove_invalid_values
""".split()  # noqa: SIM905
_ORIGINAL = "original_max_position_embeddings"


def matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


class Settings:
    """Each reader takes the default that transformers has. Null counts as absent, except that it turns a flag or an
    optional size off.
    """

    def __init__(self, values: Mapping[str, Any], ignore: Sequence[str]) -> None:
        self._values = {name: value for name, value in values.items() if not matches(str(name), ignore)}
        self._read: set[str] = set()

    def optional(self, name: str, default: Any = None) -> Any:
        self._read.add(name)
        return self._values.get(name, default)

    def _get(self, name: str, default: Any) -> Any:
        return default if (value := self.optional(name)) is None else value

    def size(self, name: str, default: int, least: int = 1) -> int:
        return check_integer(name, self._get(name, default), least)

    def optional_size(self, name: str, default: int | None = None) -> int | None:
        return None if (value := self.optional(name, default)) is None else check_integer(name, value, least=1)

    def number(self, name: str, default: float) -> float:
        return check_number(name, self._get(name, default), least=0)

    def flag(self, name: str, default: bool) -> bool:
        self.one_of(name, default, not default)
        return bool(self.optional(name, default))

    def one_of(self, name: str, *allowed: Any) -> Any:
        """The first is the default."""
        if (value := self._get(name, allowed[0])) not in allowed:
            raise ValueError(
                f"got {name} = {value!r}, wanted {' or '.join(map(repr, allowed))}: no other is implemented"
            )
        return value

    def rope(self, theta: float, context: int) -> dict[str, Any]:
        """As `rope_theta` and `rope_scaling`, or as transformers 5 writes both, in `rope_parameters`."""
        given = [self._get(name, {}) for name in ("rope_parameters", "rope_scaling")]
        if not all(isinstance(each, Mapping) for each in given):
            raise ValueError(f"rope_parameters and rope_scaling: got {given}, wanted objects or null")
        scaling = {name: value for name, value in (given[1] or given[0]).items() if value is not None}
        theta = scaling.pop("rope_theta", given[0].get("rope_theta") or self.number("rope_theta", theta))
        self.optional("rope_theta")
        if scaling.pop("partial_rotary_factor", 1) != 1 or self.one_of("partial_rotary_factor", 1) != 1:
            raise ValueError("got a partial_rotary_factor, wanted 1: no other is implemented")
        if scaling.get("rope_type", scaling.get("type")) in ("yarn", "llama3"):
            scaling.setdefault(_ORIGINAL, context)
        try:
            checked = checked_scaling(scaling)
        except ValueError as error:
            raise ValueError(f"rope_{error}") from None
        return {"rope_theta": theta, "rope_scaling": None if checked["rope_type"] == "default" else checked}

    def refuse_the_rest(self) -> None:
        for name in "is_decoder", "is_encoder_decoder", "add_cross_attention", "pruned_heads":
            self.one_of(name, False, {}, *[True] * (name == "is_decoder"))
        unread = (name for name, value in self._values.items() if name not in self._read and value is not None)
        if unknown := [name for name in unread if not matches(str(name), _HARMLESS)]:
            raise ValueError(
                f"it sets {some(unknown)}, which is not implemented; to leave it out, pass ignore={unknown}"
            )
