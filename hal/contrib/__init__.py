"""What needs an optional package. Nothing here imports one until it is used."""
