"""Small ONNX models, in ONNX's text form."""

import numpy as np

X = np.arange(6, dtype="f4").reshape(2, 3)
SUMS = """
sums (float[rows, 3] x, float[3] bias) => (float[rows, 3] sum, float[rows, 3] negated) {
    sum = Add(x, bias)
    negated = Neg(x)
}"""
WORDS = "words (string[n, m] text) => (string[m, n] turned) { turned = Transpose(text) }"
PICK = "pick (float[n] x, int64 at) => (float y) { y = Gather(x, at) }"
SPLIT = "split (float[n] x) => (seq(float[]) parts) { parts = SplitToSequence(x) }"
ENDLESS = """
endless (int64 count, float[1] x) => (float[1] y) {
    y = Loop(count, , x) <body = step (int64 i, bool go, float[1] a) => (bool on, float[1] b) {
        on = Identity(go)
        b = Neg(a)
    }>
}"""


def built(graph):
    import onnx.parser

    header = '<ir_version: 8, opset_import: ["" : 17]>'
    return onnx.parser.parse_model(header + graph).SerializeToString()
