"""Checks a command's options before doit does, whose own messages show its internals."""

import getopt
from collections.abc import Sequence

from doit.cmdparse import CmdOption, CmdParse, CmdParseError

from modelkiln.config.load import command_line_keys
from modelkiln.errors import KilnError, suggest


def _why_unknown(name: str, arguments: Sequence[str], options: Sequence[CmdOption], command: str) -> str:
    # Given -check, getopt reports only the first letter that it does not know.
    word = next(word for word in arguments if word[:1] == "-" and name in word).partition("=")[0]
    if (key := word.lstrip("-").replace("-", "_")) in command_line_keys():
        return f"{word} is not an option, but there is such a setting. Write it as {key}=VALUE."
    known = [f"--{long}" for option in options for long in (option.long, option.inverse) if long]
    nearest = suggest(f"--{word.lstrip('-')}", [*known, "--help"], otherwise=())
    return f"`{command}` has no option {word}. {nearest or f'`{command} --help` lists its options.'}"


def check(parser: CmdParse, arguments: Sequence[str], command: str) -> None:
    """Refuses an option that a command does not have, or a value that an option cannot take."""
    try:
        given, _ = getopt.getopt(list(arguments), parser.get_short(), parser.get_long())
    except getopt.GetoptError as error:
        flag = f"-{error.opt}" if len(error.opt) == 1 else f"--{error.opt}"
        if (found := parser.get_option(flag)[0]) is None:
            raise KilnError(_why_unknown(error.opt, arguments, parser.options, command)) from None
        fault = "takes no value" if found.type is bool else "needs a value after it"
        raise KilnError(f"{flag} {fault}. See `{command} --help`.") from None
    for flag, value in given:
        option = parser.get_option(flag)[0]
        try:
            if option.type is not bool:
                option.str2type(value)
        except CmdParseError:
            number = "whole number" if option.type is int else "number"
            cure = suggest(value, option.choices) or f"Give a {number}."
            raise KilnError(f"{flag} cannot be {value!r}. {cure}") from None
