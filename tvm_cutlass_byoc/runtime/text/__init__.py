"""Texts to tokens, batches and vectors, with no PyTorch."""
