"""``python -m toolkit generate``: a pretrained model continues a prompt."""

from __future__ import annotations

import sys
import time
from typing import Any

import toolkit as tk
from toolkit.demo.text import printable
from toolkit.models.hub import find_file
from toolkit.nn.tensor_files import read_json

TOKENS = 64


def run_generate(
    name: str, prompt: str, count: int, temperature: float, seed: int, device: str | None, chat: bool
) -> int:
    """The text goes to standard output as it comes, and the speed to standard error."""
    try:
        from tokenizers import Tokenizer
        from tokenizers.decoders import DecodeStream
    except ImportError as error:
        raise ImportError('it needs a tokenizer: pip install "numba-mesh-toolkit[hub]"') from error
    if prompt.encode(errors="ignore").decode() != prompt:
        raise ValueError("the prompt has bytes that are not text in this terminal's encoding")
    ends = read_json(find_file(name, "config.json")).get("eos_token_id")
    path = find_file(name, "tokenizer.json")
    try:
        tokenizer = Tokenizer.from_file(str(path))
    except Exception as error:  # the library raises nothing narrower
        raise ValueError(f"{path} is not a tokenizer: {error}") from error
    ids = tokenizer.encode(_as_chat(name, prompt) if chat else prompt, add_special_tokens=not chat).ids
    if not ids:
        raise ValueError("the prompt has no tokens")
    model = tk.models.from_pretrained(name, device)
    if len(ids) > model.config.context:
        raise ValueError(f"the prompt has {len(ids):,} tokens, and the model's context is {model.config.context:,}")

    decoder = DecodeStream(ids=ids, skip_special_tokens=True)
    times: list[float] = []
    for fresh in model.stream([ids], count, temperature, seed):
        if not times and not chat:  # only now, after any notices of compiling
            print(printable(prompt), end="")
        times.append(time.perf_counter())
        if fresh.item() in (ends if isinstance(ends, list) else [ends]):
            break
        print(printable(decoder.step(tokenizer, fresh.item()) or ""), end="", flush=True)
    print()
    steady = times[3:]  # the first steps compile, trace and capture
    speed = f", {(len(steady) - 1) / (steady[-1] - steady[0]):.1f} a second" if len(steady) > 1 else ""
    print(f"[{len(times)} tokens on {model.tokens.weight.device}{speed}]", file=sys.stderr)
    return 0


def _as_chat(name: str, prompt: str) -> str:
    """A template is code from a stranger, so it runs in Jinja's sandbox, as in transformers."""
    from jinja2 import TemplateError
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    settings = read_json(find_file(name, "tokenizer_config.json"))
    template: Any = settings.get("chat_template")
    if not isinstance(template, str):
        template = find_file(name, "chat_template.jinja").read_text("utf-8")
    tokens = {
        key: value["content"] if isinstance(value, dict) else value
        for key, value in settings.items()
        if key.endswith("_token")
    }
    try:
        compiled = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True).from_string(template)
        return compiled.render(messages=[{"role": "user", "content": prompt}], add_generation_prompt=True, **tokens)
    except TemplateError as error:
        raise ValueError(f"--chat: the model's template failed: {error}") from error
