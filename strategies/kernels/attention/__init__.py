"""The kernels of fused attention, and what they share."""
