"""Finds the commands in the manual's pages."""

import re
import shlex
import textwrap


def commands(page):
    """From lines of code, with what follows two spaces taken for a comment, and from `code` in the text."""
    text = page.read_text()
    found = re.findall(r"^(?: {4}|\$ |- run: )((?:doit|modelkiln)\b(?!\.).*?)(?:  .*)?$", text, re.MULTILINE)
    found += re.findall(r"^(doit .*?)  +#", text, re.MULTILINE)
    return list(dict.fromkeys(found + re.findall(r"[`(]((?:doit|modelkiln) [^`)]+)[`)]", text)))


def walkthrough(page, heading):
    """The settings under a heading, and the arguments of each of its commands."""
    text = page.read_text().partition(f"## {heading}\n")[2].partition("\n## ")[0]
    settings = textwrap.dedent(re.search(r"```toml\n(.*?) *```", text, re.DOTALL)[1])
    return settings, [shlex.split(line) for line in re.findall(r"^ {7}(?:modelkiln|python) (.*)", text, re.MULTILINE)]
