"""Kernels: compiling them, reading what they take, and checking their launches."""
