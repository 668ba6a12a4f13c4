"""Sharing memory with other libraries, by DLPack and the CUDA array interface."""
