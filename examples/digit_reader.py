"""Read handwritten digits with a small network on a device, and keep the answers that are sure.

    python examples/digit_reader.py
    HAL_BACKEND=vulkan python examples/digit_reader.py   # needs glslang, for the GLSL
    HAL_BACKEND=cuda python examples/digit_reader.py

NumPy first trains the network, in a second or so. The data is "Optical Recognition of Handwritten
Digits" by E. Alpaydin and C. Kaynak (UCI Machine Learning Repository), as scikit-learn has it.
"""

import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import hal


def dense(x, w, b, out, rows, inputs, outputs, rectify):
    result = x.reshape(rows, inputs) @ w + b
    out.reshape(rows, outputs)[...] = np.maximum(result, 0) if rectify else result


DENSE_GLSL = """#version 450
layout(local_size_x = 8, local_size_y = 8) in;
layout(binding = 0) readonly buffer X { float x[]; };
layout(binding = 1) readonly buffer W { float w[]; };
layout(binding = 2) readonly buffer B { float b[]; };
layout(binding = 3) writeonly buffer Out { float result[]; };
layout(push_constant) uniform Scalars { uint rows; uint inputs; uint outputs; bool rectify; };
void main() {
    uint column = gl_GlobalInvocationID.x, row = gl_GlobalInvocationID.y;
    if (row >= rows || column >= outputs) return;
    float sum = b[column];
    for (uint i = 0; i < inputs; i++) sum += x[row * inputs + i] * w[i * outputs + column];
    result[row * outputs + column] = rectify ? max(sum, 0) : sum;
}"""
DENSE_CUDA = """
__global__ void dense(const float* x, const float* w, const float* b, float* out,
                      unsigned rows, unsigned inputs, unsigned outputs, bool rectify) {
    unsigned column = blockIdx.x * blockDim.x + threadIdx.x;
    unsigned row = blockIdx.y * blockDim.y + threadIdx.y;
    if (row >= rows || column >= outputs) return;
    float sum = b[column];
    for (unsigned i = 0; i < inputs; i++) sum += x[row * inputs + i] * w[i * outputs + column];
    out[row * outputs + column] = rectify ? fmaxf(sum, 0) : sum;
}"""


def softmax(scores, *_):
    scores[...] = np.exp(scores - scores.max(axis=1, keepdims=True))
    scores /= scores.sum(axis=1, keepdims=True)


SOFTMAX_GLSL = """#version 450
layout(local_size_x = 64) in;
layout(binding = 0) buffer Scores { float scores[]; };
layout(push_constant) uniform Scalars { uint rows; uint columns; };
void main() {
    if (gl_GlobalInvocationID.x >= rows) return;
    uint first = gl_GlobalInvocationID.x * columns, end = first + columns;
    float top = scores[first], sum = 0;
    for (uint i = first; i < end; i++) top = max(top, scores[i]);
    for (uint i = first; i < end; i++) sum += scores[i] = exp(scores[i] - top);
    for (uint i = first; i < end; i++) scores[i] /= sum;
}"""
SOFTMAX_CUDA = """
__global__ void softmax(float* scores, unsigned rows, unsigned columns) {
    unsigned index = blockIdx.x * blockDim.x + threadIdx.x;
    if (index >= rows) return;
    float *row = scores + index * columns, top = row[0], sum = 0;
    for (unsigned i = 0; i < columns; i++) top = fmaxf(top, row[i]);
    for (unsigned i = 0; i < columns; i++) sum += row[i] = expf(row[i] - top);
    for (unsigned i = 0; i < columns; i++) row[i] /= sum;
}"""


def keep_sure(scores, out, sizes, columns, threshold):
    found = np.argwhere(scores > threshold)
    out[: len(found)], sizes[0] = found, len(found)


# One invocation goes through the scores, which keeps the answers in order.
KEEP_SURE_GLSL = """#version 450
layout(local_size_x = 1) in;
layout(binding = 0) readonly buffer Scores { float scores[]; };
layout(binding = 1) writeonly buffer Out { ivec2 found[]; };
layout(binding = 2) writeonly buffer Sizes { int sizes[]; };
layout(push_constant) uniform Scalars { int columns; float threshold; };
void main() {
    int count = 0;
    for (int i = 0; i < scores.length(); i++)
        if (scores[i] > threshold) found[count++] = ivec2(i / columns, i % columns);
    sizes[0] = count;
}"""
KEEP_SURE_CUDA = """
__global__ void keep_sure(hal::span<const float> scores, int2* found, int* sizes,
                          int columns, float threshold) {
    int count = 0;
    for (int i = 0; i < scores.size(); i++)
        if (scores[i] > threshold) found[count++] = {i / columns, i % columns};
    sizes[0] = count;
}"""


@dataclass
class Network(hal.Operator):
    """Two layers, from pixels to the probability of each digit. The hidden one is scratch."""

    hidden: tuple
    last: tuple

    def weights(self):
        return self.hidden, self.last

    def kernels(self, dev):
        return (
            dev.kernel(python=dense, glsl=DENSE_GLSL, cuda=DENSE_CUDA),
            dev.kernel(python=softmax, glsl=SOFTMAX_GLSL, cuda=SOFTMAX_CUDA),
        )

    def outputs(self, images):
        return hal.TensorSpec((images.shape[0], len(self.last[1])), "f4")

    def workspace(self, images):
        return hal.TensorSpec((images.shape[0], len(self.hidden[1])), "f4")

    def run(self, call, images):
        (layer, normalize), rows = call.kernels, len(images)
        steps = [(images, call.workspace, True), (call.workspace, call.out, False)]
        for (w, b), (x, out, rectify) in zip(call.weights, steps):
            scalars = [rows, *w.shape, rectify]
            call.stream.launch(layer, (len(b), rows), reads=[x, w, b], writes=out, scalars=scalars)
        call.stream.launch(normalize, rows, writes=call.out, scalars=call.out.shape)


@dataclass
class KeepSure(hal.Operator):
    """An (image, digit) row for each probability over a threshold, which is above one half."""

    threshold: float

    def kernels(self, dev):
        return dev.kernel(python=keep_sure, glsl=KEEP_SURE_GLSL, cuda=KEEP_SURE_CUDA)

    def outputs(self, scores):
        return hal.TensorSpec((hal.Bounded(scores.shape[0]), 2), "i4")

    def run(self, call, scores):
        scalars = [scores.shape[1], self.threshold]
        call.stream.launch(call.kernels, 1, reads=scores, writes=call.out, scalars=scalars)


def with_numpy(network, images):
    hidden = np.maximum(images @ network.hidden[0] + network.hidden[1], 0)
    softmax(scores := hidden @ network.last[0] + network.last[1])
    return hidden, scores


def train(images, labels):
    random = np.random.default_rng(0)
    layers = [
        (random.normal(0, 0.15, shape).astype("f4"), np.zeros(shape[1], "f4"))
        for shape in ((64, 48), (48, 10))
    ]
    network, truth = Network(*layers), np.eye(10, dtype="f4")[labels]
    for _ in range(400):
        hidden, scores = with_numpy(network, images)
        last_error = (scores - truth) / len(images)
        hidden_error = last_error @ network.last[0].T * (hidden > 0)
        for (w, b), x, error in zip(layers, (images, hidden), (hidden_error, last_error)):
            w -= 0.5 * x.T @ error
            b -= 0.5 * error.sum(axis=0)
    return network


def main():
    table = np.loadtxt(Path(__file__).with_name("digits.csv.gz"), "f4", delimiter=",")
    images, labels = table[:, :64] / 16, table[:, 64].astype(int)
    network, threshold, start = train(images[:1200], labels[:1200]), 0.95, 1200
    with hal.open() as dev, dev.stream().resource as resource:
        print(f"On {dev.info.id} ({dev.info.name}):")
        keep = resource.build_dynamic(KeepSure(threshold))
        for size in (1, 32, 7, 32, 500, 7):
            batch, truth = images[start : start + size], labels[start : start + size]
            start += size
            cached = resource.find_static(network, batch) is not None
            scores = resource.build_static(network, batch)(batch)
            scores, sure = dev.get([scores, keep(scores)])

            expected = with_numpy(network, batch)[1]
            # Rounding may tip a score that is all but on the threshold.
            tipped = {*map(tuple, sure)} ^ {*map(tuple, np.argwhere(expected > threshold))}
            if not np.allclose(scores, expected, atol=1e-5) or any(
                abs(expected[at] - threshold) > 1e-5 for at in tipped
            ):
                sys.exit(f"The batch of {size} differs from NumPy's.")
            right = np.count_nonzero(truth[sure[:, 0]] == sure[:, 1])
            how = "replayed" if cached else "recorded"
            print(f"  a batch of {size}, {how}: sure of {len(sure)}, and right about {right}")
        print(f"Every result matches NumPy's. Bytes by purpose: {resource.report()}")


if __name__ == "__main__":
    try:
        main()
    except hal.HalError as error:
        sys.exit(str(error))
