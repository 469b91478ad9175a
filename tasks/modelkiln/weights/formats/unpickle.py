"""Follows a pickle's opcodes within fixed limits, and calls nothing that it names.

Python's unpickler cannot be held to limits: it allocates what a file claims, and hashes keys of any depth.
"""

import pickletools
from collections.abc import Callable, Iterable
from typing import Any, BinaryIO, NamedTuple

MAX_OPCODES, MAX_DEPTH = 2_000_000, 100
_LONGEST_KEY = 1000


class Unsupported(ValueError):
    """Says that a file may be sound, but is over a limit or in a form that is not read."""


class Name(NamedTuple):
    """Stands for a class or a function that the pickle would import."""

    module: str
    name: str


class _Tuple(tuple[Any, ...]):
    depth = 0


def _tuple(items: list[Any]) -> _Tuple:
    made = _Tuple(items)
    if depth := max((item.depth + 1 for item in items if isinstance(item, _Tuple)), default=0):
        if depth >= MAX_DEPTH:
            raise Unsupported(f"its tuples are nested over the limit of {MAX_DEPTH} deep")
        made.depth = depth
    return made


def _set(table: Any, pairs: Iterable[tuple[Any, Any]]) -> Any:
    if isinstance(table, dict):
        table.update(pair for pair in pairs if isinstance(pair[0], str) and len(pair[0]) <= _LONGEST_KEY)
    return table


def _made_by_a_call(arguments: Any) -> dict[str, Any]:
    """Returns an empty dictionary, which can stand for any object. Python 2 gave an OrderedDict its items here."""
    table: dict[str, Any] = {}
    if len(arguments) == 1 and isinstance(items := arguments[0], list):
        _set(table, ((item[0], item[1]) for item in items if isinstance(item, list | _Tuple) and len(item) == 2))
        items.clear()  # So that no opcode goes through them again.
    return table


def load(file: BinaryIO, call: Callable[[Name, Any], Any], persistent: Callable[[Any], Any]) -> Any:
    """Returns the pickle's numbers, text, tuples and lists, and its dictionaries with their text keys.

    `call` gives the result of a call that it knows, or None. `persistent` gives what a persistent id stands for.
    """
    stack: list[Any] = []
    below_marks: list[list[Any]] = []
    memo: dict[str, Any] = {}
    for count, (opcode, argument, _) in enumerate(pickletools.genops(file)):
        if count >= MAX_OPCODES:
            raise Unsupported(f"it is over the limit of {MAX_OPCODES:,} opcodes")
        wanted, marked = opcode.stack_before, []
        if pickletools.markobject in wanted:
            wanted, marked, stack = wanted[: wanted.index(pickletools.markobject)], stack, below_marks.pop()
        if len(wanted) > len(stack):
            raise ValueError(f"its {opcode.name} has nothing to work on")
        taken = [stack.pop() for _ in wanted][::-1] + marked
        match opcode.name:
            case "STOP":
                return taken[0]
            case "MARK":
                below_marks.append(stack)
                stack = []
            # Numbers can be chosen to collide in a dictionary, and text cannot.
            case "BINPUT" | "LONG_BINPUT" | "PUT":
                memo[hex(argument or 0)] = stack[-1]
            case "MEMOIZE":
                stack += taken
                memo[hex(len(memo))] = stack[-1]
            case "BINGET" | "LONG_BINGET" | "GET":
                stack.append(memo[hex(argument or 0)])
            case "DUP":
                stack += taken * 2
            case "NEWTRUE" | "NEWFALSE":
                stack.append(opcode.name == "NEWTRUE")
            case "EMPTY_TUPLE" | "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(_tuple(taken))
            case "EMPTY_LIST" | "LIST":
                stack.append(taken)
            case "APPEND" | "APPENDS":
                stack.append(taken[0])
                if isinstance(taken[0], list):
                    taken[0].extend(taken[1:])
            case "EMPTY_DICT" | "DICT" | "SETITEM" | "SETITEMS":
                table = taken.pop(0) if wanted else {}
                stack.append(_set(table, zip(taken[::2], taken[1::2], strict=True)))
            case "GLOBAL" | "STACK_GLOBAL":
                module, name = taken or str(argument).split(" ", 1)
                stack.append(Name(module, name) if isinstance(module, str) and isinstance(name, str) else None)
            case "REDUCE" | "NEWOBJ":
                result = call(*taken) if isinstance(taken[0], Name) else None
                stack.append(_made_by_a_call(taken[1]) if result is None else result)
            case "BINPERSID":
                stack.append(persistent(taken[0]))
            case "BUILD":
                stack.append(taken[0])
            case _:
                # A number or text is the opcode's argument. Sets and the like hold no weights.
                stack += [argument] * len(opcode.stack_after)
