"""The parts of a runner that one repro needs, as text for repro.py."""

import ast
import re
from collections.abc import Iterator, Mapping, Sequence
from importlib import resources
from typing import Any

# The dicts that the script passes to the module as its `settings` or `limits`.
Arguments = Sequence[Mapping[str, Any]]


def embed(module: str, entry: str, arguments: Arguments) -> tuple[set[str], list[str]]:
    """The imports and the definitions that `entry` reaches, less what only a worker needs."""
    source = resources.files("onnxreduce._runners").joinpath(f"{module}.py").read_text("utf-8")
    lines = dict(enumerate(source.splitlines(), 1))
    statements = ast.parse(source).body[1:]  # All but its docstring.
    # A statement that binds no name, such as a call, is there for its effect.
    needed = {node for node in statements if not _bound_by(node)}
    pending = [entry, *(name for node in needed for name in _trim(node, lines, arguments))]
    while pending:
        name = pending.pop()
        for node in (each for each in statements if each not in needed and name in _bound_by(each)):
            needed.add(node)
            pending += _trim(node, lines, arguments)
    imports, definitions = set(), []
    for node in (each for each in statements if each in needed):
        first = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
        while lines.get(first - 1, "").startswith("#"):
            first -= 1
        text = "\n".join(lines[n] for n in range(first, _end(node) + 1) if n in lines)
        if isinstance(node, ast.Import | ast.ImportFrom):
            imports.add(text)
        else:
            definitions.append(re.sub(r",\s*(stage=)?stage\b", "", text))
    title = source.lstrip('"').splitlines()[0].rstrip('"')
    return imports, [f"# ==== {title}", *definitions]


def _bound_by(node: ast.stmt) -> list[str]:
    if isinstance(node, ast.Import | ast.ImportFrom):
        return [each.asname or each.name.partition(".")[0] for each in node.names]
    if isinstance(node, ast.Assign | ast.AnnAssign):
        names = (each for each in ast.walk(node) if isinstance(each, ast.Name))
        return [each.id for each in names if isinstance(each.ctx, ast.Store)]
    return [node.name] if isinstance(node, ast.FunctionDef | ast.ClassDef) else []


def _trim(node: ast.AST, lines: dict[int, str], arguments: Arguments) -> Iterator[str]:
    """Take what a reader does not need out of `lines`, and yield the names that the rest uses."""
    if isinstance(node, ast.If) and _is_dead(node, arguments):
        _replace(lines, node.lineno, _end(node))
        return
    if isinstance(node, ast.FunctionDef) and node.returns:
        node.args.args = [ast.arg(each.arg) for each in node.args.args if each.arg != "stage"]
        node.args.vararg = node.args.vararg and ast.arg(node.args.vararg.arg)
        header = f"{' ' * node.col_offset}def {node.name}({ast.unparse(node.args)}):"
        _replace(lines, node.lineno, _end(node.returns), header)
        node.returns = None
    elif isinstance(node, ast.With) and ast.unparse(node.items[0]).startswith("stage("):
        assert len(node.items) == 1, "`stage` needs a `with` of its own"
        for number in range(node.lineno + 1, _end(node) + 1):
            lines[number] = lines[number][4:]
        del lines[node.lineno]
    elif isinstance(node, ast.AnnAssign):
        annotation = f": {ast.unparse(node.annotation)}"
        lines[node.lineno] = lines[node.lineno].replace(annotation, "", 1)
        node.annotation = ast.Constant(None)
    elif isinstance(node, ast.Name):
        yield node.id
    for child in ast.iter_child_nodes(node):
        yield from _trim(child, lines, arguments)


def _is_dead(block: ast.If, arguments: Arguments) -> bool:
    """Whether the block starts as `if "plugins" in settings:` does, and can never be entered."""
    match block.test:
        case ast.Compare(
            ast.Constant(key), [ast.In() | ast.NotIn() as test], [ast.Name("settings" | "limits")]
        ):
            is_given = {key in each for each in arguments}
            return not block.orelse and is_given == {isinstance(test, ast.NotIn)}
    return False


def _replace(lines: dict[int, str], first: int, last: int, text: str | None = None) -> None:
    for number in range(first, last + 1):
        del lines[number]
    if text is not None:
        lines[first] = text


def _end(node: ast.stmt | ast.expr) -> int:
    return node.end_lineno or node.lineno
