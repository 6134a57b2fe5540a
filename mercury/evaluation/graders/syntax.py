"""Parse Python for the graders, which run in several threads at once."""

import ast
import threading

# Some releases of Python 3.11 keep one count of recursion for all threads, and raise `SystemError`
# if two of them build a tree at once (CPython's issue 106905).
_LOCK = threading.Lock()


def parse_program(source: str, filename: str) -> ast.Module:
    with _LOCK:
        return ast.parse(source, filename)


def parse_expression(source: str) -> ast.expr:
    with _LOCK:
        return ast.parse(source, mode="eval").body
