"""Tells whether the script itself catches an error of its loader, and goes on to the next batch."""

import ast
import builtins
import functools
import linecache
import sys
import traceback
from collections.abc import Iterator

_LOOPS = (ast.For, ast.AsyncFor, ast.While)
_PASSING_ON = ("autopilot.loop.loaders", "torch.")  # modules that, like Python's, only pass it on


def script_handles(kind: type[BaseException]) -> bool:
    """Whether the fetch in hand is inside a `try` for this error, with no loop in between.

    A `try` around a whole loop would lose the rest of the pass, and so does not count.
    """
    for frame, line in traceback.walk_stack(sys._getframe()):
        module = str(frame.f_globals.get("__name__"))
        if module.startswith(_PASSING_ON) or module.partition(".")[0] in sys.stdlib_module_names:
            continue
        source = "".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals))
        for block in reversed(list(_blocks_around(_parsed(source), line))):
            if isinstance(block, _LOOPS):
                return False
            if isinstance(block, ast.FunctionDef | ast.AsyncFunctionDef):
                break
            if isinstance(block, ast.Try) and line <= (block.body[-1].end_lineno or 0):
                handler = next((one for one in block.handlers if _catches(one, kind)), None)
                if handler and not _gives_up(handler.body[-1]):
                    return True
    return False


@functools.lru_cache(maxsize=16)
def _parsed(source: str) -> ast.AST:
    try:
        return ast.parse(source)
    except SyntaxError:  # the file has been edited since
        return ast.Pass()


def _blocks_around(node: ast.AST, line: int) -> Iterator[ast.AST]:
    """The statements that hold the line, from the outermost in."""
    for child in ast.iter_child_nodes(node):
        is_block = isinstance(child, ast.stmt | ast.ExceptHandler)
        if is_block and child.lineno <= line <= child.end_lineno:  # type: ignore[attr-defined]
            yield child
            yield from _blocks_around(child, line)


def _gives_up(last: ast.stmt) -> bool:
    call = last.value if isinstance(last, ast.Expr) else None
    exits = isinstance(call, ast.Call) and ast.unparse(call.func).endswith("exit")
    return exits or isinstance(last, ast.Raise | ast.Break)


def _catches(handler: ast.ExceptHandler, kind: type[BaseException]) -> bool:
    if handler.type is None:
        return True
    listed = handler.type.elts if isinstance(handler.type, ast.Tuple) else [handler.type]
    names = {ast.unparse(one).rpartition(".")[2] for one in listed}
    aliased = [getattr(builtins, name, None) for name in names]  # IOError is OSError
    return any(base.__name__ in names or base in aliased for base in kind.__mro__)
