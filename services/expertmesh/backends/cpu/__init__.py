"""The CPU back end, over the native kernels."""
