"""Remove the lines with which a reply tries out its own code, as evalplus does before grading.

A reply often ends with `print(f(2))` or `assert f(2) == 5`. Such a line may be wrong or wait for
input, and the function is right all the same. Other statements at the top level stay, since the
function may need a constant, a table that a loop fills, or a higher recursion limit.
"""

import ast
import warnings

from mercury.evaluation.graders.syntax import parse_program

_MAX_PROGRAM_LENGTH = 100_000  # A longer program is run as it is.
_DEFINITIONS = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
_IMPORTS = ast.Import | ast.ImportFrom
# A statement that uses one of these names is there to show or to test something.
_TRIAL_NAMES = {"print", "input", "open", "exit", "__name__", "unittest", "doctest", "pytest"}


def without_trial_lines(program: str, tests: str) -> str:
    """Return `program` without the top-level statements that only try what `tests` will call."""
    if len(program) > _MAX_PROGRAM_LENGTH:
        return program
    warnings.filterwarnings("ignore", module="<reply>")  # such as those for invalid escapes
    try:
        module = parse_program(program, "<reply>")
        used_by_tests = _global_names(parse_program(tests, "<reply>").body)
        kept = _needed_statements(module.body, used_by_tests)
        return program if len(kept) == len(module.body) else ast.unparse(ast.Module(kept, []))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return program  # Running it reports what is wrong.


def _needed_statements(statements: list[ast.stmt], used_by_tests: set[str]) -> list[ast.stmt]:
    definitions = {node.name: node for node in statements if isinstance(node, _DEFINITIONS)}
    # What the tests reach through the definitions and the assignments must stay.
    needed, size = set(used_by_tests), -1
    while size < len(needed):
        size = len(needed)
        for statement in statements:
            if _bound_names(statement) & needed and not _is_main_guard(statement):
                needed |= _global_names([statement])

    own = (statement for statement in statements if not isinstance(statement, _IMPORTS))
    bound = set().union(*map(_bound_names, own))
    trial_names = (_TRIAL_NAMES - bound) | (used_by_tests & bound)
    # A function that the tests do not reach, such as `main`, is part of a trial if it is called.
    for name, definition in definitions.items():
        if name not in needed and _global_names([definition]) & trial_names:
            trial_names.add(name)

    kept = []
    for statement in statements:
        is_trial = isinstance(statement, ast.Assert) or _global_names([statement]) & trial_names
        # `if __name__ == "__main__":` may assign any name, and is still not part of the solution.
        is_needed = _bound_names(statement) & needed and not _is_main_guard(statement)
        if isinstance(statement, _DEFINITIONS | _IMPORTS) or is_needed or not is_trial:
            kept.append(statement)
        else:
            trial_names |= _bound_names(statement)
    return kept


def _is_main_guard(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and "__name__" in _names(statement.test, ast.Load)


def _bound_names(statement: ast.stmt) -> set[str]:
    """Return the global names that `statement` defines, imports or assigns to."""
    if isinstance(statement, _DEFINITIONS):
        return {statement.name}
    containers = {
        name
        for node in ast.walk(statement)
        if isinstance(node, ast.Subscript | ast.Attribute) and isinstance(node.ctx, ast.Store)
        for name in _names(node.value, ast.Load)
    }
    aliases = (node for node in ast.walk(statement) if isinstance(node, ast.alias))
    imported = {(alias.asname or alias.name).partition(".")[0] for alias in aliases}
    return _names(statement, ast.Store) | containers | imported


def _global_names(statements: list[ast.stmt]) -> set[str]:
    """Return the global names that `statements` read, which leaves out a function's variables."""
    names = set()
    for statement in statements:
        read = _names(statement, ast.Load)
        if isinstance(statement, _DEFINITIONS):
            nodes = list(ast.walk(statement))
            arguments = {node.arg for node in nodes if isinstance(node, ast.arg)}
            declared = {x for node in nodes if isinstance(node, ast.Global) for x in node.names}
            read -= (arguments | _names(statement, ast.Store)) - declared
        names |= read
    return names


def _names(tree: ast.AST, context: type[ast.expr_context]) -> set[str]:
    nodes = ast.walk(tree)
    return {x.id for x in nodes if isinstance(x, ast.Name) and isinstance(x.ctx, context)}
