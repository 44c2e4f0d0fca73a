"""What the CUDA kernels do at GPT-2's width, as the emulator counts it for sm_90: ``python benchmarks/counts.py``.

The cases are those of gpu.py, forward and backward in bfloat16, on 2,048 tokens. Counts are exact, and are not times.
``--small`` only tests this script.
"""

import sys
from functools import partial

from gpu import SMALL, Bench, Sizes, cases

import toolkit as tk

SIZES = Sizes(tokens=2048, length=1024, heads=2, vocabulary=50257, matrix=0)


def main() -> None:
    print("| kernels | traffic over the least | 128-bit | wavefronts over the ideal | most registers | spills |")
    print("|---|--:|--:|--:|--:|--:|")
    for case in cases(SMALL if "--small" in sys.argv else SIZES):
        step = Bench(is_small=True).step_of(case.ours, case, partial(tk.tensor, device="emulator:sm_90"))
        with tk.emulator.profile(sanitize=False) as profile:
            step()
        counts, assemblies = profile.counts, [launch.assembly for launch in profile.launches]
        traffic = f"{counts.global_bytes / case.least_bytes:.2f}x" if case.least_bytes else ""
        registers, spills = max(each.registers for each in assemblies), sum(each.spills for each in assemblies)
        shares = f"{counts.wide_share:.1%} | {counts.wavefront_ratio:.2f}x"
        print(f"| {case.name} | {traffic} | {shares} | {registers} | {spills} |", flush=True)


if __name__ == "__main__":
    main()
