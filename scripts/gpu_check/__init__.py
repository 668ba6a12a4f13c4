"""The pieces of check_gpu.py. They import only the standard library, but for `probes`."""
