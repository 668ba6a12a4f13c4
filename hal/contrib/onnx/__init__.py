"""ONNX Runtime models."""
