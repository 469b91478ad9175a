"""Gives those of doit's own commands that we do not change the same plain errors as ours."""

from doit import cmd_forget, cmd_help, cmd_ignore

from modelkiln.cli.commands.base import Plain


class Forget(Plain, cmd_forget.Forget):
    pass


class Ignore(Plain, cmd_ignore.Ignore):
    pass


class Help(Plain, cmd_help.Help):
    pass
