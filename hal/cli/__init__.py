"""The `hal` command. `import hal` loads none of this."""
