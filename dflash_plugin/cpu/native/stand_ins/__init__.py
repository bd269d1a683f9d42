"""Native versions of vLLM's Triton kernels."""
