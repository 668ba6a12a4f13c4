"""One copy of a tree on each host of a Dask cluster."""
