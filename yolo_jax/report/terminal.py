"""Users' text on a terminal."""


def printable(text: str) -> str:
    """A name could otherwise move the cursor, or change the colours."""
    return "".join(x if x.isprintable() or x == "\n" else ascii(x)[1:-1] for x in text)
