"""Loads and calls a compiled model. Needs TVM's runtime alone."""
