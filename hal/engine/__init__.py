"""What is behind a device: its queues, their hazards, its memory and its lifetime."""
