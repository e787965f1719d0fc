"""Runs the LLVM IR of AMD kernels on the CPU, and catches what a GPU would let pass."""
