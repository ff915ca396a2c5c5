"""The forward and backward kernels, which run on one device."""
