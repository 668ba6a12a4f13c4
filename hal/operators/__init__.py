"""The stream resource: a workspace, weights and cached operators for one stream."""
