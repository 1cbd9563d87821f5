"""Attention, alone or as the epilogue of its projection."""
