"""nvcc, the host's tools, and the cache of what they build."""
