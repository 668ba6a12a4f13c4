"""Array files into bundles and back, a piece at a time: safetensors, .npz and .npy."""
