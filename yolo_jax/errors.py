"""The one kind of error that the command prints without a traceback."""


class UserError(Exception):
    """Something that the user can mend. The message names the file, the place and the remedy."""
