"""numba kernels. Import them only through `salnet.kernels.dispatch.load_kernels`."""
