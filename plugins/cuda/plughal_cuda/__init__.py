"""The CUDA backend: NVIDIA GPUs, through CuPy."""

from plughal_cuda.backend import CudaBackend

__all__ = ["CudaBackend"]
