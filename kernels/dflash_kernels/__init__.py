"""The GPU kernels, one to a file: a PyTorch reference, a Triton kernel and its launcher."""
