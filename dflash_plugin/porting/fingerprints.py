"""What is kept of a definition to see that it has changed. Comments and types do not count."""

import ast
import hashlib

from dflash_plugin.porting.vllm_source import Definition, Function

_UNCOUNTED = {"annotation", "returns", "type_comment", "type_params", "kind", "ctx", "simple"}
_LONGEST_VALUE = 60


def _is_text(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _dump(node: object) -> object:
    """Unlike `ast.dump`, this is the same on every version of Python."""
    if isinstance(node, list):
        return [_dump(each) for each in node if not _is_text(each)]
    if isinstance(node, ast.JoinedStr):
        return [_dump(part.value) for part in node.values if isinstance(part, ast.FormattedValue)]
    if isinstance(node, ast.AnnAssign):
        return _dump(ast.Assign([node.target], node.value or ast.Constant(...)))
    if not isinstance(node, ast.AST):
        return repr(node)
    fields = ((name, value) for name, value in ast.iter_fields(node) if name not in _UNCOUNTED)
    return [type(node).__name__, *(_dump(value) for _, value in fields if value is not None)]


def hash_code(code: ast.AST | list[ast.stmt]) -> str:
    return hashlib.sha256(repr(_dump(code)).encode()).hexdigest()[:8]


def _value(node: ast.expr | None) -> str:
    if node is None:
        return ""
    text = ast.unparse(node)
    return "=" + (text if len(text) <= _LONGEST_VALUE else f"<{hash_code(node)}>")


def _parameters(arguments: ast.arguments) -> list[str]:
    positional = [*arguments.posonlyargs, *arguments.args]
    defaults = [*[None] * (len(positional) - len(arguments.defaults)), *arguments.defaults]
    names = [each.arg + _value(default) for each, default in zip(positional, defaults, strict=True)]
    if arguments.vararg or arguments.kwonlyargs:
        names.append("*" + (arguments.vararg.arg if arguments.vararg else ""))
    for each, default in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True):
        names.append(each.arg + _value(default))
    return [*names, f"**{arguments.kwarg.arg}"] if arguments.kwarg else names


def _is_decorated(function: Function, decorator: str) -> bool:
    return any(ast.unparse(each).endswith(decorator) for each in function.decorator_list)


def _required_members(cls: ast.ClassDef) -> list[str]:
    """The fields that a caller must give, and the methods that a subclass must."""
    names = []
    for node in cls.body:
        if isinstance(node, ast.AnnAssign) and node.value is None:
            names.append(ast.unparse(node.target))
        elif isinstance(node, Function) and _is_decorated(node, "abstractmethod"):
            names.append(node.name)
    return [name for name in names if not name.startswith("_")]


def signature(definition: Definition) -> str:
    """Words apart from each other, so that a report can name the ones that differ."""
    node = definition.node
    if isinstance(node, Function):
        is_property = _is_decorated(node, "property")
        return "attribute" if is_property else "; ".join(["def", *_parameters(node.args)])
    if isinstance(node, ast.ClassDef):
        return "; ".join(["class", *_required_members(node)])
    if isinstance(node, ast.Assign | ast.AnnAssign):
        target = node.target if isinstance(node, ast.AnnAssign) else node.targets[0]
        has_default = isinstance(target, ast.Name)
        return "attribute" + (_value(node.value) if has_default else "")
    return "module" if isinstance(node, ast.Module) else f"import {definition.name}"


def body(definition: Definition) -> str:
    node = definition.node
    if isinstance(node, Function | ast.ClassDef | ast.Module):
        return hash_code(node.body)
    return "" if isinstance(node, ast.Import | ast.ImportFrom) else hash_code(node)
