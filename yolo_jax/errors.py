"""The one kind of error that the command prints without a traceback."""

import difflib


class UserError(Exception):
    """Something that the user can mend. The message names the file, the place and the remedy."""


def nearest(key: str, known: list[str]) -> str:
    """The name that a mistyped one most likely meant. The right word in the wrong group counts as near."""
    same_word = [name for name in known if name.split(".")[-1] == key.split(".")[-1].lstrip("-")]
    return difflib.get_close_matches(key, same_word or known, n=1, cutoff=0)[0]
