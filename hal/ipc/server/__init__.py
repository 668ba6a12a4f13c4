"""The serving side: a `session` for each client, in a named `server` or a worker (`child`)."""
