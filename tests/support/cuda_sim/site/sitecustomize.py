"""With this folder on PYTHONPATH, a process gets a simulated machine once it reaches for CUDA."""

import atexit
import importlib.machinery
import os
import sys


class _Finder:
    def find_spec(self, name, path, target=None):
        if name != "plughal_cuda.api":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        load = spec.loader.exec_module

        def load_and_simulate(module):
            from support import cuda_sim

            load(module)
            machines.append(cuda_sim.install())

        spec.loader.exec_module = load_and_simulate
        return spec


@atexit.register
def _report():
    if machines and machines[0].violations:
        print(*machines[0].violations, sep="\n", file=sys.stderr, flush=True)
        os._exit(70)


machines = []
sys.meta_path.insert(0, _Finder())
