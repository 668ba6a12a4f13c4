"""Build a graph in shared memory, with no second copy, and sample it from several processes.

    python examples/graph_sampler.py [--nodes 1000000] [--samplers 3]

The graph is random, and in compressed-column form: the edges that lead to node n are those from
`starts[n]` up to `starts[n + 1]`, and `sources` has the node that each comes from.
"""

import argparse
import contextlib
import os
import sys

import numpy as np

import hal

CHUNK = 1 << 16


def build(writer, nodes):
    random = np.random.default_rng(0)
    starts = np.concatenate([[0], random.integers(1, 20, nodes).cumsum()])
    edges = int(starts[-1])
    writer.write_metadata({"nodes": nodes, "edges": edges})
    writer.write_array(starts)
    sources = writer.reserve_array(edges, np.int64)
    writer.write_array(None)  # the type of each edge, which this graph does without
    embedding = writer.reserve_dict({"embedding": ((nodes, 16), np.float32)})["embedding"]
    weight = writer.reserve_dict({"weight": (edges, np.float32)})["weight"]
    random.random(out=embedding, dtype=np.float32)
    random.random(out=weight, dtype=np.float32)
    for first in range(0, edges, CHUNK):
        sources[first : first + CHUNK] = random.integers(0, nodes, min(CHUNK, edges - first))
    return writer.flush()


class Sampler:
    def __init__(self, name):
        reader = hal.BundleReader(name)
        self.sizes = reader.read_metadata()
        self.starts, self.sources, self.edge_types = (reader.read_array() for _ in range(3))
        self.node_features, self.edge_features = reader.read_dict(), reader.read_dict()

    def sample(self, seeds, fanout, seed):
        """Draw `fanout` neighbours of each seed node, with their features."""
        first, stop = self.starts[seeds, None], self.starts[seeds + 1, None]
        edges = np.random.default_rng(seed).integers(first, stop, (len(seeds), fanout))
        neighbours = self.sources[edges]
        return {
            "neighbours": neighbours,
            "embedding": self.node_features["embedding"][neighbours],
            "weight": self.edge_features["weight"][edges],
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--nodes", type=int, default=200_000)
    parser.add_argument("--samplers", type=int, default=3)
    options = parser.parse_args()
    if min(options.nodes, options.samplers) < 1:
        parser.error("--nodes and --samplers must be 1 or more")
    name = f"graph-{os.getpid()}"
    with hal.BundleWriter(name) as writer, contextlib.ExitStack() as stack:
        bundle, here = build(writer, options.nodes), Sampler(name)
        print(f"{here.sizes} in {bundle.nbytes / 1e6:.0f} MB, shared by every sampler.")
        samplers = [
            stack.enter_context(hal.spawn(Sampler, (name,))) for _ in range(options.samplers)
        ]
        batches = np.random.default_rng(1).integers(0, options.nodes, (30, 512))
        futures = [
            samplers[turn % len(samplers)].submit("sample", seeds, 10, turn)
            for turn, seeds in enumerate(batches)
        ]
        for turn, future in enumerate(futures):
            expected = here.sample(batches[turn], 10, turn)
            if not all(np.array_equal(future.result()[key], expected[key]) for key in expected):
                sys.exit(f"Batch {turn} differs from this process's own.")
    print(f"{len(batches)} batches from {len(samplers)} samplers match this process's own.")


if __name__ == "__main__":
    try:
        main()
    except hal.HalError as error:
        sys.exit(str(error))
