"""Running any backend in a process of its own."""
