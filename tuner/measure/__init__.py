"""Times candidates on real GPUs: which ones, in what process, and one at a time."""
