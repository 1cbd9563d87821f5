"""Finds the tokens that a mask hides, and makes the calls skip them."""
