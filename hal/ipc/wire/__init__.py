"""Carrying messages between two processes: slots, the signals that announce them, exceptions."""
