"""The passes that change a program, from its first simplifying to the joining of its calls."""

from .program import Call, Program
