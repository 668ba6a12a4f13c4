"""PyTorch modules whose tensors are those of a bundle."""
