"""Has child processes try every variant on the GPU, and writes down the rankings. This process never opens the GPU."""

from __future__ import annotations

import contextlib
import math
import queue
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

from toolkit.core import rankings
from toolkit.core.variants import families as declared
from toolkit.jit.cache import cache_dir
from toolkit.machine import launched_ranks, started_as_ranks, thread_count
from toolkit.tuning.child import PEER, Child, ChildError
from toolkit.tuning.findings import Findings, Timing

TIME_LIMIT = 20.0
MAX_COMPILERS = 6  # each holds a context and a sample's arrays on the GPU
_SERVER = "toolkit.tuning.server:Server"


def tune(*families: str, modules: Sequence[str] = (), time_limit: float = TIME_LIMIT) -> dict[tuple[str, str], str]:
    """Test and time each variant on the GPU, remember the fastest, and print a table. By default, for all families.

    `modules` are imported first, in the child process that does the work; those that have declared a family here need
    no mention. A kernel that runs for `time_limit` seconds counts as hung. Returns why each ``(family, variant)`` that
    failed did so.
    """
    from tqdm import tqdm

    _check_arguments(families, modules, time_limit)
    modules = list(dict.fromkeys([*modules, *_declaring_modules(families)]))
    failures: dict[tuple[str, str], str] = {}
    kept = []
    try:
        with contextlib.closing(Child(_SERVER, modules, time_limit)) as child:
            plan = child.ask("plan", families)
            for each in plan["families"]:
                _check_writable(Path(each["path"]).parent)
            print(plan["gpu"] + (f"\n{plan['no_peer']}, so its columns are empty." if plan["no_peer"] else ""))
            _compile_in_parallel(plan["families"], modules, time_limit)
            with tqdm(total=sum(len(each["samples"]) for each in plan["families"]), unit="sample", leave=False) as bar:
                for each in plan["families"]:
                    findings = _tune_family(child, each, not plan["no_peer"], bar)
                    tqdm.write(f"\n{findings}")
                    rankings.write(Path(each["path"]), findings.rankings(), findings.failures)
                    kept.append(findings.family)
                    failures |= {(findings.family, name): reason for name, reason in findings.failures.items()}
    except KeyboardInterrupt:
        print(f"\nStopped. Finished and saved: {', '.join(kept) or 'nothing'}.", file=sys.stderr)
        raise
    finally:
        for family in declared.values():
            family.forget_choices()
    print(f"\nSaved in {rankings.folder()}")
    return failures


def _check_arguments(families: Sequence[str], modules: Sequence[str], time_limit: float) -> None:
    if isinstance(modules, str) or not all(isinstance(name, str) for name in (*families, *modules)):
        raise TypeError(f"families and modules: got {families} and {modules!r}, wanted names, and a list of names")
    if not (isinstance(time_limit, int | float) and 0 < time_limit < math.inf):
        raise ValueError(f"time_limit: got {time_limit!r}, wanted a positive number of seconds")
    if started_as_ranks():
        count, variable = launched_ranks()
        raise RuntimeError(
            f"this is one of {count} ranks ({variable}), which would disturb each other's times; "
            "tune in one process, and the ranks will read its results"
        )


def _declaring_modules(names: Sequence[str]) -> list[str]:
    wanted = [family for family in declared.values() if (family.name in names if names else family.samples)]
    for family in wanted:
        if family.module == "__main__":
            raise ValueError(
                f"{family.name} is declared in a script or a notebook, which the tuner's child process cannot import; "
                "move it to a module, or name the families to tune"
            )
    return [family.module for family in wanted]


def _check_writable(folder: Path) -> None:
    """Before minutes of work."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise OSError(
            f"the results cannot be saved in {folder} ({error.strerror}); "
            f"set {rankings.FOLDER_VARIABLE} to a writable folder, here and where they are to be used"
        ) from None


def _compile_in_parallel(plans: list[dict[str, Any]], modules: Sequence[str], time_limit: float) -> None:
    """Compiling takes most of the time, and unlike timing it can share the machine."""
    from tqdm import tqdm

    jobs = [(plan["family"], variant) for plan in reversed(plans) for variant in plan["variants"]]
    count = min(thread_count(), MAX_COMPILERS, len(jobs))
    if count < 2 or not cache_dir("ptx"):
        return
    children, idle = [Child(_SERVER, modules, time_limit) for _ in range(count)], queue.SimpleQueue[Child]()
    for child in children:
        idle.put(child)

    def compile_variant(job: tuple[str, str]) -> None:
        child = idle.get()
        try:
            with contextlib.suppress(ChildError):  # the trials meet it again, and report it
                child.ask("compile", *job)
        finally:
            idle.put(child)

    with ThreadPoolExecutor(count) as pool, contextlib.ExitStack() as stack:
        for child in children:
            stack.callback(child.close)
        futures = [pool.submit(compile_variant, job) for job in jobs]
        for future in tqdm(as_completed(futures), "compiling", len(jobs), leave=False, unit="variant"):
            future.result()


def _tune_family(child: Child, plan: dict[str, Any], with_peer: bool, bar: Any) -> Findings:
    default, *rivals = plan["variants"]
    found = Findings(plan["family"], default, rivals)
    for index, (sample, is_timed, flops) in enumerate(plan["samples"]):
        bar.set_description(f"{found.family}, {sample}")
        while True:  # each failure takes one runner out
            try:
                answer = child.ask("trial", found.family, index, found.survivors, with_peer)
            except ChildError as error:
                reason = f"on {sample}: {error}"
                if error.culprit == PEER:
                    found.notes.append(f"PyTorch is left out from here on. It failed {reason}")
                    with_peer = False
                    continue
                if error.culprit in found.survivors:
                    found.failures[error.culprit] = reason
                    Path(plan["path"]).unlink(missing_ok=True)  # an older ranking may trust it, and we may be stopped
                    continue
                if default in found.failures:
                    found.notes.append(f"FAILED: {default}, {reason}")
                found.failures.setdefault(default, reason)
                found.is_tested &= is_timed
                break
            found.tried.update(answer["seconds"])
            if is_timed:
                found.timings.append(Timing(answer["kinds"][0], sample, flops, answer["seconds"]))
            break
        bar.update()
    return found
