"""Finds the commands in the manual's pages."""

import re


def commands(page):
    """From lines of code, with what follows two spaces taken for a comment, and from `code` in the text."""
    text = page.read_text()
    found = re.findall(r"^(?: {4}|\$ |- run: )((?:doit|modelkiln)\b(?!\.).*?)(?:  .*)?$", text, re.MULTILINE)
    found += re.findall(r"^(doit .*?)  +#", text, re.MULTILINE)
    return list(dict.fromkeys(found + re.findall(r"[`(]((?:doit|modelkiln) [^`)]+)[`)]", text)))
