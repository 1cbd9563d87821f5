"""The kernels that say where rows go: to their experts, or to packed tokens."""
