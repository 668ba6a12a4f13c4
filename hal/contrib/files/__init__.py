"""Checkpoints and array files into bundles, and bundles into files, a piece at a time."""
