"""Decode JPEG files in a pool of processes, with ProcessPoolExecutor and then with hal.Executor.

    python examples/decode_images.py              # 1080p pictures that it makes itself
    python examples/decode_images.py photos/*.jpg

It needs Pillow. The script is the same for both pools, but for the class's name.
"""

import ctypes
import sys
import tempfile
import time
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

import hal


def decode(path):
    if path == "crash":
        ctypes.string_at(0)  # as a decoder might, on a damaged file
    with Image.open(path) as image:
        return np.asarray(image.convert("RGB"))


def run(pool_class, paths):
    with pool_class(2) as pool:
        list(pool.map(decode, paths[:4]))  # start the workers
        start = time.perf_counter()
        total = sum(int(frame[::16, ::16].sum()) for frame in pool.map(decode, paths))
        seconds = time.perf_counter() - start
        print(f"{pool_class.__name__}: {len(paths)} images in {seconds:.2f} s (checksum {total})")

        futures = [pool.submit(decode, path) for path in [*paths[:9], "crash"]]
        lost = sum(future.exception() is not None for future in futures)
        print(f"  One task of {len(futures)} segfaulted, and {lost} failed.")
        try:
            pool.submit(decode, paths[0]).result()
            print("  The pool goes on.")
        except BrokenExecutor:
            print("  The pool is broken.")


def make_pictures(folder):
    cat = Image.fromarray(next(iter(np.load(Path(__file__).with_name("chelsea.npz")).values())))
    cat.convert("RGB").resize((1920, 1080)).save(path := Path(folder, "cat.jpg"))
    return [path] * 60


if __name__ == "__main__":  # which only ProcessPoolExecutor needs
    with tempfile.TemporaryDirectory() as folder:
        paths = sys.argv[1:] or make_pictures(folder)
        run(ProcessPoolExecutor, paths)
        run(hal.Executor, paths)
