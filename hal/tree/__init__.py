"""Nested data: taking a tree apart, describing and laying out the parts, and putting it together.

Bundles, calls and transfers all go through this package, and it goes through `hal._native`.
"""
