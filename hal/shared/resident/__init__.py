"""Bundles whose arrays are in a device's memory. The store has only their description."""
