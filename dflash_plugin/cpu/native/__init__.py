"""Native CPU kernels, compiled by numba on first use and cached on disk."""
