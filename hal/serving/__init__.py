"""The executor, and named servers with the supervision of their replicas."""
