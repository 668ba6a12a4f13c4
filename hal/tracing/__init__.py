"""A timeline of what every process does, made by wrapper plugins."""
