"""The leaves that a call does not copy: attached and shared arrays, tensors, remote objects."""
