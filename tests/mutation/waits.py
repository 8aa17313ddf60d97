"""Finding every wait in a package's syntax trees, and dropping or watching one in the running process."""

import ast
import copy
import inspect
import re
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, reduce
from importlib import import_module
from pathlib import Path
from types import CodeType

_VENDORS = re.compile(r"\w*(Synchronize|Wait[A-Z]\w*)")
_NAMES = re.compile(rf"_?(wait(_\w+)?|\w*synchronize|block_on|record_stream)|{_VENDORS.pattern}")
_FUNCTIONS = ast.FunctionDef | ast.AsyncFunctionDef

reached = set()
"""Where the waits that are `watched` write their names."""


@dataclass(frozen=True)
class Wait:
    module: str
    name: str
    path: Path
    function: tuple[str, ...] = field(compare=False)
    """The classes around it, and its outermost function."""
    node: ast.expr = field(compare=False)
    """The callable that waits."""
    result: object = field(compare=False)
    """What it returns when all is well."""


def _name(node):
    return getattr(node, "attr", None) or getattr(node, "id", "")


def _candidates(tree):
    """Each callable that waits for anything, with its result."""
    errors = [node.exc for node in ast.walk(tree) if isinstance(node, ast.Raise)]
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(attr=name, ctx=ast.Load()) if _NAMES.fullmatch(name):
                yield node, (0,) if _VENDORS.fullmatch(name) else None
            case ast.Call(func=ast.Name(id=name)) if _NAMES.fullmatch(name):
                yield node.func, None
            case ast.Call(args=[ast.Constant(value=str(name)), *_]) if _VENDORS.fullmatch(name) and node not in errors:
                yield node.func, None
            case ast.Attribute(attr="result", value=future) if "wait" in _name(future):
                yield node, None
            case ast.While(test=ast.UnaryOp(op=ast.Not(), operand=ast.Call(func=poll))):
                if _name(poll) in ("query", "done"):
                    yield poll, True


def _is_about_threads(node, tree, trees):
    """A method of a `Condition`, a thread's body or loop, or a function of ours in which every wait is one of those."""
    receiver = _name(getattr(node, "value", None))
    for other in ast.walk(tree):
        match other:
            case ast.Assign(targets=[target], value=kind) | ast.AnnAssign(target=target, annotation=kind):
                if _name(target) == receiver and "threading.Condition" in ast.unparse(kind):
                    return True
            case ast.Call(func=ast.Attribute(attr="Thread"), keywords=keywords):
                if any(keyword.value is node for keyword in keywords):
                    return True
            case ast.While(test=ast.Call(func=step), body=[ast.Pass()]) if step is node:
                return True
    homes = [tree] if receiver in ("", "self") else [home for path, home in trees.items() if path.stem == receiver]
    ours = [(f, home) for home in homes for f in ast.walk(home) if isinstance(f, _FUNCTIONS) and f.name == _name(node)]
    inside = [(wait, home) for f, home in ours for wait, _ in _candidates(f) if _name(wait) != f.name]
    return bool(inside) and all(_is_about_threads(wait, home, trees) for wait, home in inside)


def _function_around(node, scope):
    for child in scope.body:
        if isinstance(child, _FUNCTIONS | ast.ClassDef) and child.lineno <= node.lineno <= child.end_lineno:
            return (child.name, *(_function_around(node, child) if isinstance(child, ast.ClassDef) else ()))
    return ()


@cache
def _tree(path):
    return ast.parse(path.read_text())


def find_waits(package):
    """In every file under the package's folder."""
    trees, waits = {path: _tree(path) for path in sorted(package.rglob("*.py"))}, []
    for path, tree in trees.items():
        module = ".".join(path.relative_to(package.parent).with_suffix("").parts).removesuffix(".__init__")
        for node, result in sorted(_candidates(tree), key=lambda found: found[0].lineno):
            if not _is_about_threads(node, tree, trees):
                name = f"{path.relative_to(package)}:{node.lineno}:{node.end_col_offset}:{_name(node)}"
                waits.append(Wait(module, name, path, _function_around(node, tree), node, result))
    return waits


def dropped(wait):
    """The receiver and the arguments are still evaluated, so nothing but the wait is lost."""
    return _replaced({wait: f"(ORIGINAL, lambda *_, **__: {wait.result!r})[1]"})


def watched(waits):
    note = f"__import__('sys').modules[{__name__!r}].reached.add"
    return _replaced({wait: f"(ORIGINAL, {note}({wait.name!r}))[0]" for wait in waits})


@contextmanager
def _replaced(templates):
    codes = _compiled(tuple(templates.items()))
    originals = {function: function.__code__ for function in codes}
    try:
        for function, code in codes.items():
            function.__code__ = code
        yield
    finally:
        for function, code in originals.items():
            function.__code__ = code


@cache
def _compiled(templates):
    """For each function around one of the waits, its code with the template in that wait's place."""
    codes = {}
    for path in {wait.path for wait, _ in templates}:
        here = [(wait, template) for wait, template in templates if wait.path == path]
        replacements = {}
        for wait, template in here:
            replacements[id(wait.node)] = new = ast.parse(template, mode="eval").body
            for node in ast.walk(new):
                ast.copy_location(node, wait.node)
            new.value.elts[0] = wait.node
        module = compile(copy.deepcopy(_tree(path), replacements), path, "exec", dont_inherit=True)
        for wait, _ in here:
            member = reduce(inspect.getattr_static, wait.function, import_module(wait.module))
            function = inspect.unwrap(getattr(member, "fget", None) or getattr(member, "func", member))
            assert inspect.isfunction(function), f"{wait.name} is in no function, so it cannot be dropped"
            codes[function] = reduce(_code_named, wait.function, module)
    return codes


def _code_named(outer, name):
    (code,) = (code for code in outer.co_consts if isinstance(code, CodeType) and code.co_name == name)
    return code
