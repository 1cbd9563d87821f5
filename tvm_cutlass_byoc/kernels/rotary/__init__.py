"""Rotary positions, alone or as the epilogue of their projection."""
