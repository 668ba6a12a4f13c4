"""SPIR-V: compiling to it, checking it, and reading a kernel's interface from it."""
