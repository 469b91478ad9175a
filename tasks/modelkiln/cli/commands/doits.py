"""Gives those of doit's own commands that we do not change the same plain errors as ours."""

from doit import cmd_forget, cmd_help, cmd_ignore

from modelkiln.cli.commands.base import BaseCommand


class Forget(BaseCommand, cmd_forget.Forget):
    pass


class Ignore(BaseCommand, cmd_ignore.Ignore):
    pass


class Help(BaseCommand, cmd_help.Help):
    pass
