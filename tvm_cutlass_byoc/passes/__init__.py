"""A model from its partitioning on: the calls in order, and the stages that change them."""

from .program import Call, Program
