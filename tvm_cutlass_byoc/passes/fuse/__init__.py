"""Algebra on weights that saves kernels. Each needs the step at load, and so compile_model."""
