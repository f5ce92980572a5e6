"""The code blocks of the README and the docs."""

import re
import shlex
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


class Block(NamedTuple):
    language: str
    code: str

    @property
    def file(self):
        """The name that its first line gives it."""
        return (named := re.match(r"# (\w+\.py)\n", self.code)) and named[1]

    @property
    def commands(self):
        lines = self.code.replace("\\\n", " ").splitlines()
        return [words for line in lines if (words := shlex.split(line, comments=True))]


def blocks(page):
    return [Block(*found) for found in re.findall(r"```(sh|python)\n(.*?)```", page.read_text(), re.S)]
