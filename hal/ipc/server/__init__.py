"""The serving side: a `session` for each client of a server (`reception`) or a worker (`child`)."""
