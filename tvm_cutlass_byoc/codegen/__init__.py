"""Turns workloads and configs into C++, and C++ into a library."""
