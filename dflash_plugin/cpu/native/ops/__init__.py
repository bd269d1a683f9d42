"""Native versions of the kernels in `dflash_kernels`."""
