"""The quickstart with real weights: gpt2's from Hugging Face, or a safetensors file of yours.

    pip install ".[examples]"
    python examples/real_weights.py [FILE]

The workers find the nearest rows in the largest matrix, which for gpt2 is its token embeddings.
"""

import argparse
import json
import os
import signal
import time
from pathlib import Path

import ml_dtypes  # noqa: F401  (lets safetensors load bfloat16)
import numpy as np

import hal

try:
    from huggingface_hub import hf_hub_download
    from safetensors import SafetensorError
    from safetensors.numpy import load_file
except ImportError as error:
    raise SystemExit(f'{error}. In the project folder, run: pip install ".[examples]"') from None


def neighbours(matrix, row):
    """The three rows that point most nearly the same way as this one."""
    matrix = matrix.astype(np.float32, copy=False)
    lengths = np.sqrt(np.einsum("ij,ij->i", matrix, matrix))
    likeness = matrix @ matrix[row] / np.maximum(lengths, 1e-12)
    likeness[row] = -np.inf
    return np.argsort(-likeness, kind="stable")[:3]


class Searcher:
    def __init__(self, bundle_name, key):
        start = time.perf_counter()
        self.weights = hal.attach(bundle_name)
        self.attach_ms = (time.perf_counter() - start) * 1e3
        self.key = key

    def neighbours(self, row):
        return neighbours(self.weights[self.key], row)

    def costs(self):
        status = dict(
            line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines()
        )
        return self.attach_ms, int(status["RssAnon"].split()[0]) / 1024

    def hang(self):
        time.sleep(3600)


parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("file", nargs="?", help="a .safetensors file (default: gpt2's, 548 MB)")
path = parser.parse_args().file
words, rows = {}, [0, -1]
if path is None:
    path = hf_hub_download("openai-community/gpt2", "model.safetensors")
    tokens = json.loads(Path(hf_hub_download("openai-community/gpt2", "vocab.json")).read_bytes())
    words = {row: repr(token.replace("Ġ", " ")) for token, row in tokens.items()}
    rows = [tokens["Ġmemory"], tokens["ĠParis"]]

try:
    weights = load_file(path)
except (OSError, SafetensorError) as error:
    parser.error(f"{path} cannot be read as safetensors: {error}")
matrices = [key for key, array in weights.items() if array.ndim == 2 and array.size]
if not matrices:
    parser.error(f"{path} has no matrix to search")
key = max(matrices, key=lambda key: weights[key].size)
expected = {row: neighbours(weights[key], row) for row in rows}


def show(worker, row, found):
    np.testing.assert_array_equal(found, expected[row])
    names = ", ".join(str(words.get(each, each)) for each in found)
    print(f"Worker {worker.pid} answered correctly: nearest to {words.get(row, row)} are {names}")


start = time.perf_counter()
bundle = hal.publish(f"real-weights-{os.getpid()}", weights)
elapsed = time.perf_counter() - start
print(f"Published {len(weights)} arrays, {bundle.nbytes / 1e6:.0f} MB, in {elapsed:.2f} s")
weights.clear()  # the bundle is now the only copy

with (
    bundle,
    hal.spawn(Searcher, args=(bundle.name, key), restart=True) as first,
    hal.spawn(Searcher, args=(bundle.name, key), restart=True) as second,
):
    for worker, row in zip((first, second), rows):
        show(worker, row, worker.proxy.neighbours(row))
        attach_ms, private_mib = worker.proxy.costs()
        print(
            f"  It attached in {attach_ms:.1f} ms, and has {private_mib:.0f} MiB of its own in all"
        )

    stuck = first.submit("hang")
    waiting = first.submit("neighbours", rows[0])
    time.sleep(0.5)
    print(f"Killing worker {first.pid} in the middle of a call, with another call waiting")
    os.kill(first.pid, signal.SIGKILL)
    print(f"The running call failed: {stuck.exception()!r}")
    show(first, rows[0], waiting.result())

left = [info for info in hal.bundles() if info.name == bundle.name]
print(f"Closed everything. Left in shared memory: {left or 'nothing'}")
