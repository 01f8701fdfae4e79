"""The parts of a runner that one repro needs, as text for repro.py."""

import ast
from collections.abc import Iterator, Mapping, Sequence
from importlib import resources
from typing import Any

# The dicts that the script passes to the module as its `settings` or `limits`.
Arguments = Sequence[Mapping[str, Any]]


def embed(module: str, entry: str, arguments: Arguments) -> tuple[set[str], list[str]]:
    """The imports and the definitions that `entry` reaches, less what only a worker needs."""
    source = resources.files("onnxreduce._runners").joinpath(f"{module}.py").read_text("utf-8")
    lines = dict(enumerate(source.splitlines(), 1))
    statements = {name: node for node in ast.parse(source).body for name in _bound_by(node)}
    needed, pending = set(), [entry]
    while pending:
        name = pending.pop()
        if name in statements and name not in needed:
            needed.add(name)
            pending += _trim(statements[name], lines, arguments)
    imports, definitions = set(), []
    for node in dict.fromkeys(node for name, node in statements.items() if name in needed):
        first = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
        while lines.get(first - 1, "").startswith("#"):
            first -= 1
        text = "\n".join(lines[n] for n in range(first, _end(node) + 1) if n in lines)
        if isinstance(node, ast.Import | ast.ImportFrom):
            imports.add(text)
        else:
            definitions.append(text.replace(", stage)", ")"))
    title = source.lstrip('"').splitlines()[0].rstrip('"')
    return imports, [f"# ==== {title}", *definitions]


def _bound_by(node: ast.stmt) -> list[str]:
    if isinstance(node, ast.Import | ast.ImportFrom):
        return [each.asname or each.name for each in node.names]
    if isinstance(node, ast.Assign):
        return list(map(ast.unparse, node.targets))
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
    """Whether it tests for a key, as in `if "plugins" in settings:`, and never finds it so."""
    match block.test:
        case ast.Compare(
            ast.Constant(key), [ast.In() | ast.NotIn() as test], [ast.Name("settings" | "limits")]
        ):
            found = {key in each for each in arguments}
            return not block.orelse and found == {isinstance(test, ast.NotIn)}
    return False


def _replace(lines: dict[int, str], first: int, last: int, text: str | None = None) -> None:
    for number in range(first, last + 1):
        del lines[number]
    if text is not None:
        lines[first] = text


def _end(node: ast.stmt | ast.expr) -> int:
    return node.end_lineno or node.lineno
