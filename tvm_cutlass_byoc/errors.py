"""The one error that users are meant to catch."""


class CutlassError(Exception):
    """A fault that the user can mend. Its message names the cause and the remedy."""
