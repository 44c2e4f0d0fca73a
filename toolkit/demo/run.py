"""The demo, from top to bottom."""

from __future__ import annotations

import contextlib
import itertools
import math
import tempfile
import textwrap
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from tqdm import tqdm

import toolkit as tk
from toolkit.comm.ledger import Ledger
from toolkit.demo import agreement, precompile, text
from toolkit.demo.training import (
    BATCH,
    CONFIG,
    MICROBATCHES,
    Model,
    build_model,
    forward_and_backward,
    held_out_loss,
    learning_rate,
    update_biases,
)
from toolkit.devices import device_problem, get_device

STEPS, STEPS_ON_EMULATOR = 500, 10
HELD_OUT_SEQUENCES, HELD_OUT_SEQUENCES_ON_EMULATOR = 512, 32
SAMPLE_BYTES, SAMPLE_BYTES_ON_EMULATOR = 240, 40
PROMPT_BYTES = 24


@dataclass
class Training:
    losses: list[float]
    tokens_a_second: float
    collectives: Ledger
    routings: list[tk.nn.Routing]


class Demo:
    """Everything that can be refused is checked on construction, before anything is compiled."""

    def __init__(
        self,
        device: str | None,
        mesh: tk.Mesh,
        steps: int | None,
        path: Path | None,
        out: Path,
        encoding: str | None = None,
        family: str | None = None,
    ) -> None:
        self.device, self.mesh, self.out, self.family = get_device(device).name, mesh, out, family
        self.speaks = 0 in mesh.local_ranks  # under MPI, every rank computes and only the first reports
        self.is_emulated = self.device == "emulator"
        self.steps = steps or (STEPS_ON_EMULATOR if self.is_emulated else STEPS)
        self.stages = mesh.shape[mesh.dim("pp")] if "pp" in mesh.axis_names else 1
        if self.stages > CONFIG.layers:
            raise ValueError(f"--mesh: got pp={self.stages}, wanted at most the model's {CONFIG.layers} layers")
        self.source = path.name if path else "Newton's Opticks"
        self.training_text, self.held_out_text = text.split_text(text.read_text(path, encoding), CONFIG.context)
        try:
            out.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=out).close()
        except OSError as error:
            raise ValueError(f"cannot write to the folder {out}: {error.strerror}") from error

    def say(self, message: object = "") -> None:
        if self.speaks:
            print(message, flush=True)

    def run(self) -> int:
        """The exit status: 1 if a comparison failed or the loss is not finite."""
        model = build_model(self.device, self.mesh, self.family)
        size = sum(parameter.size for parameter in model.parameters())
        config, kind = model.config, f"{self.family}, " if self.family else ""
        experts = f"top-{config.k} of {config.experts} experts, " if config.experts else ""
        self.say(f"Model: {kind}{config.layers} layers, width {config.width}, {experts}{size:,} parameters")
        self.say(f"Text:  {self.source}, {len(self.training_text):,} bytes and {len(self.held_out_text):,} held out")
        self.say(f"Where: {self.mesh} on {self.device}" + f", in {MICROBATCHES} microbatches" * (self.stages > 1))
        self.say("Compiling kernels that are not cached yet; the first run takes longer.")

        kernels = self.device if self.device != "cpu" else "emulator" if device_problem("cuda") else "cuda"
        is_needed_later = kernels != self.device and not device_problem(kernels)
        with precompile.in_background(kernels, self.family) if is_needed_later else contextlib.nullcontext():
            batches = text.random_batches(self.training_text, BATCH, CONFIG.context)
            first_batch = agreement.batch_with_margin(build_model("cpu", None, self.family), batches)
            training = self._train(model, itertools.chain([first_batch], batches))
            marks = self._evaluate(model, training)
        self.say(f"\nCollectives of one step:\n{textwrap.indent(repr(training.collectives), '  ')}")
        agrees = self._compare(first_batch, kernels)
        self._draw(model, training, marks)
        return 0 if agrees and all(map(math.isfinite, marks.values())) else 1

    def _train(self, model: Model, batches: Iterator[agreement.Batch]) -> Training:
        optimizer = tk.nn.AdamW(model.parameters(), betas=(0.9, 0.99))
        train = forward_and_backward(model, self.stages > 1)
        has_biases = bool(model.buffers())
        losses, times = [], [time.perf_counter()]
        progress = tqdm(range(self.steps), desc="Training", unit="step", mininterval=0.5, disable=not self.speaks)
        for step in progress:
            optimizer.lr = learning_rate(step, self.steps)
            batch = next(batches)
            with tk.ledger() as collectives:
                loss, routings = train(*batch)
                optimizer.step()
            optimizer.zero_grad()
            if self.stages > 1 and (has_biases or step == self.steps - 1):  # a pipeline returns the loss alone
                with tk.no_grad():
                    model(batch[0], routings=routings)
            update_biases(model, routings)
            losses.append(loss.item())
            times.append(time.perf_counter())
            progress.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)
        durations = np.diff(times)[1 if self.steps > 1 else 0 :]  # the first step loads or compiles the kernels
        return Training(losses, BATCH * CONFIG.context / durations.mean(), collectives, routings)

    def _evaluate(self, model: Model, training: Training) -> dict[str, float]:
        count = HELD_OUT_SEQUENCES_ON_EMULATOR if self.is_emulated else HELD_OUT_SEQUENCES
        held_out = text.even_sample(self.held_out_text, count, CONFIG.context)
        ours, bigram = held_out_loss(model, *held_out), text.bigram_loss(self.training_text, *held_out)
        self.say(f"\nTraining loss: {training.losses[0]:.3f} at step 1, {training.losses[-1]:.3f} at step {self.steps}")
        verdict = "below" if ours < bigram else "NOT below"
        self.say(f"Held-out loss: {ours:.3f} nats a byte, {verdict} a bigram model's {bigram:.3f}")
        self.say(f"Speed: {training.tokens_a_second:,.0f} tokens a second")

        prompt = self.training_text[None, -PROMPT_BYTES:].astype(np.int32)
        count = SAMPLE_BYTES_ON_EMULATOR if self.is_emulated else SAMPLE_BYTES
        sample = bytes(model.generate(prompt, count, temperature=0.7)[0, PROMPT_BYTES:].tolist()).decode(
            errors="replace"
        )
        self.say(f"\nSample:\n{textwrap.indent(text.printable(sample), '  | ', lambda line: True)}")
        return {"held-out": ours, "bigram, held-out": bigram}

    def _compare(self, batch: agreement.Batch, kernels: str) -> bool:
        """`kernels` is the device that runs the `@cuda.jit` kernels."""

        def first_step(device: str, mesh: tk.Mesh | None = None) -> dict[str, np.ndarray]:
            return agreement.loss_and_gradients(build_model(device, mesh, self.family), batch, in_parts=self.stages > 1)

        self.say(f"\nFirst step; the worst element's relative difference (limit {agreement.TOLERANCE:.0e}):")
        alone = first_step(self.device)
        differences = [agreement.compare(first_step(self.device, self.mesh), alone)]
        self.say(f"  mesh against one device, on {self.device}: {differences[-1]}")
        if problem := device_problem(kernels):
            self.say(f"  @cuda.jit kernels against cpu kernels: skipped, because {problem}")
        else:
            found, reference = (alone if device == self.device else first_step(device) for device in (kernels, "cpu"))
            differences.append(agreement.compare(found, reference))
            self.say(f"  @cuda.jit kernels, on {kernels}, against cpu kernels: {differences[-1]}")
        return all(difference.ok for difference in differences)

    def _draw(self, model: Model, training: Training, marks: dict[str, float]) -> None:
        from matplotlib.figure import Figure

        figure = Figure(figsize=(14, 6.2), layout="constrained")
        lower = "load" if training.routings else "loss"
        panels = figure.subplot_mosaic([["loss", "holdings"], [lower, "holdings"]], width_ratios=(1, 1.25))
        tk.viz.loss_curve(training.losses, marks=marks, ax=panels["loss"])
        tk.viz.holdings(model, ax=panels["holdings"])
        if training.routings:
            tk.viz.expert_load(training.routings, ax=panels["load"])
        if self.speaks:
            figure.savefig(self.out / "demo.png", dpi=110)
        self.say(f"\nFigure: {self.out / 'demo.png'}")
