"""What the CUDA kernels do at GPT-2's width, as the emulator counts it for sm_90: ``python benchmarks/counts.py``.

The cases are those of gpu.py, forward and backward in bfloat16, on 2,048 tokens. Counts are exact, and are not times.
``--small`` only tests this script.
"""

import sys

from gpu_workloads.kernels import FAMILIES, SMALL, Case, Sizes

import toolkit as tk

SIZES = Sizes(tokens=2048, length=1024, heads=2, vocabulary=50257, matrix=0)


def row(name: str, case: Case, sizes: Sizes, device: str) -> str:
    inputs = [tk.tensor(x, device=device, requires_grad=x.dtype == sizes.dtype) for x in case.arrays]
    with tk.emulator.profile(sanitize=False) as profile:
        out = case.ours(*inputs)
        out.backward(sizes.normal(*out.shape))
    counts, assemblies = profile.counts, [launch.assembly for launch in profile.launches]
    traffic = f"{counts.global_bytes / sum(case.least_bytes):.2f}x" if any(case.least_bytes) else ""
    registers, spills = max(each.registers for each in assemblies), sum(each.spills for each in assemblies)
    return f"| {name} | {traffic} | {counts.wide_share:.1%} | {counts.wavefront_ratio:.2f}x | {registers} | {spills} |"


def main() -> None:
    print("| kernels | traffic over the least | 128-bit | wavefronts over the ideal | most registers | spills |")
    print("|---|--:|--:|--:|--:|--:|")
    sizes = SMALL if "--small" in sys.argv else SIZES
    for name, make in FAMILIES.items():
        case = make(sizes)
        with tk.tuning.use() as ran:
            print(row(name, case, sizes, "emulator:sm_90"), flush=True)
        if ran:  # the family has variants
            print(row(f"{name}, Hopper's variant", case, sizes, "emulator:sm_90a"), flush=True)


if __name__ == "__main__":
    main()
