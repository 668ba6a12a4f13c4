"""Run the benchmarks, print their tables as Markdown, and draw the chart in docs/."""

import argparse
import importlib
import os
import platform
from importlib.metadata import distributions, version
from pathlib import Path

import hal

_GROUPS = {
    "model": "sharing",
    "small_arrays": "sharing",
    "one_of_many": "sharing",
    "republishing": "versions",
    "watching": "versions",
    "device_bundle": "versions",
    "echo_4k": "calls",
    "echo_dict": "calls",
    "echo_600k": "calls",
    "echo_64m": "calls",
    "echo_chart": "calls",
    "keywords": "payloads",
    "changing_shapes": "payloads",
    "python_objects": "payloads",
    "large_bytes": "payloads",
    "torch_tensor": "payloads",
    "pipelining": "habits",
    "one_core": "habits",
    "busy_cores": "habits",
    "starting": "habits",
    "idle": "calls",
    "death": "calls",
    "single_sentences": "sentences",
    "sentence_batches": "sentences",
    "vector_steps": "environments",
    "pool_maps": "pools",
    "pool_echoes": "pools",
    "onnx_call": "services",
    "references": "services",
    "many_clients": "services",
    "replica_calls": "serving",
    "streamed_items": "serving",
    "batches": "serving",
    "replica_death": "serving",
    "isolated_uploads": "services",
    "vulkan_launches": "devices",
    "vulkan_allocation": "devices",
    "vulkan_transfers": "devices",
    "strided_copies": "kernels",
    "slang_blur": "kernels",
    "slang_filter": "kernels",
    "cached_kernels": "kernels",
    "queued_launches": "commands",
    "small_puts": "commands",
    "operator_call": "commands",
    "growing_cache": "commands",
    "small_leaves": "trees",
    "many_leaves": "trees",
    "model_to_device": "trees",
    "cuda_uploads": "cuda",
    "cuda_launches": "cuda",
    "cuda_loans": "cuda",
    "cuda_attach": "cuda",
}
_PACKAGES = (
    "numpy",
    "cupy-cuda12x",
    "cupy-cuda13x",
    "torch",
    "safetensors",
    "tensordict",
    "iceoryx2",
    "onnxruntime",
    "tokenizers",
    "gymnasium",
    "loky",
    "pandas",
    "vulkan",
    "wgpu",
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "groups", nargs="*", help=f"any of {', '.join(_GROUPS)} (default: all but CUDA's)"
    )
    parser.add_argument("--rounds", type=int, default=21, help="turns for each contender")
    options = parser.parse_args()
    if unknown := set(options.groups) - set(_GROUPS):
        parser.error(f"no such group: {', '.join(unknown)}")
    if options.rounds < 2:
        parser.error("--rounds must be 2 or more")

    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    versions = {each.name: version(each.name) for each in distributions() if each.name in _PACKAGES}
    print(
        f"{next(names, platform.machine())}, {len(os.sched_getaffinity(0))} cores, "
        f"Python {platform.python_version()}, "
        f"plughal {'with' if hal.compiled else 'WITHOUT'} its compiled core, "
        f"{', '.join(map(' '.join, sorted(versions.items())))}; {options.rounds} rounds."
    )
    for group in options.groups or [name for name in _GROUPS if _GROUPS[name] != "cuda"]:
        getattr(importlib.import_module(f"benchmarks.{_GROUPS[group]}"), group)(options.rounds)


if __name__ == "__main__":
    main()
