"""A CUTLASS backend for Apache TVM."""
