"""The syntax tree of one function, and what each mention of a name in it does to that name."""

import ast
import enum
import functools
import linecache
import types
from collections.abc import Iterator
from typing import Any


class Act(enum.Flag):
    """What a line does with a name, here `x`."""

    NONE = 0
    READ = enum.auto()  # anything that is not listed below, such as `x.seek(0)` or `f(x)`
    PEEK = enum.auto()  # `len(x)`, `x.fileno()`, `x is None`
    LOOKUP = enum.auto()  # `x[key]`
    ASK = enum.auto()  # `key in x`, `x.get(key)`, or `x[key]` inside a `try`
    STORE = enum.auto()  # `x = value`
    FILL = enum.auto()  # the same, on first use only
    COUNT = enum.auto()  # `x += 1`, `x[key] += 1`, `x.append(value)`, `x = max(x, value)`
    OWN_ITEM = enum.auto()  # `x[index] = value`, where `index` is what `__getitem__` was given
    REMEMBER = enum.auto()  # `x[key] = value` inside or after an `if` or a `try`, with an ASK
    EDIT = enum.auto()  # `x[key] = value` elsewhere, `x.pop()`, `x.clear()`
    ITEM = enum.auto()  # `x[key].y = value`, `x[key][:] = value`
    WRITE = enum.auto()  # `x[:] = value`, `x["name"] = value`, `x.y = value`, `f(out=x)`
    PASS = enum.auto()  # marks a READ that gives all of it to a function: `f(x)`
    SEEK = enum.auto()  # marks `os.lseek(x, ...)`
    WHILE_FILLING = enum.auto()  # marks any other act in the `if` of a FILL


_COUNTING = frozenset({"append", "add", "remove", "discard"})
_EDITING = frozenset({"pop", "popitem", "popleft", "clear", "move_to_end", "extend", "insert"})
_WRITING = frozenset({"fill", "sort", "put", "update", "reverse", "paste", "resize"})
_FILLING = frozenset({"copyto", "readinto", "recv_into", "read_direct", "shuffle", "pack_into"})
_VIEWING = frozenset({"view", "reshape", "ravel", "numpy", "narrow", "memoryview", "from_numpy"})
_ALLOCATING = frozenset({"empty", "zeros", "empty_like", "zeros_like", "bytearray"})
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)

Found = tuple[Act, ast.AST, str]
"""An act, the node where it happens, and the last attribute on the way there."""


class Source:
    """One function's syntax tree. Functions that it defines count as part of it."""

    def __init__(self, tree: Any, code: types.CodeType) -> None:
        self._nodes = list(ast.walk(tree))
        self._parents = {c: node for node in self._nodes for c in ast.iter_child_nodes(node)}
        body = tree.body if isinstance(tree.body, list) else [tree.body]
        self.names = [n for line in body for n in ast.walk(line) if isinstance(n, ast.Name)]
        self.parameters = code.co_varnames[: code.co_argcount]
        assigned = {node.id for node in self.names if not isinstance(node.ctx, ast.Load)}
        declared = (n.names for n in self._nodes if isinstance(n, ast.Global))
        self._locals = assigned | {n.arg for n in self._nodes if isinstance(n, ast.arg)}
        self._locals -= {*code.co_freevars, *(name for names in declared for name in names)}
        self._index = set(self.parameters[1:2] if code.co_name == "__getitem__" else ()) - assigned
        is_method = "." in code.co_qualname.rpartition("<locals>.")[2]
        self._self = set(self.parameters[:is_method])
        assignments = (node for node in self._nodes if isinstance(node, ast.Assign))
        self.keeps_a_file = any(
            _called(line.value) == "open" and not isinstance(line.targets[0], ast.Name)
            for line in assignments
        )
        self.asks_for_its_thread = not {"get_ident", "current_thread"}.isdisjoint(code.co_names)

    def is_local(self, name: str) -> bool:
        return name in self._locals

    def above(self, node: ast.AST, steps: int = 1) -> Any:
        """Return the node that encloses this one, or None."""
        above = self._parents.get(node)
        return above if steps == 1 or above is None else self.above(above, steps - 1)

    def attributes_not_of(self, name: str | None) -> set[str]:
        """Return the attributes that are used on anything but this name."""
        nodes = (node for node in self._nodes if isinstance(node, ast.Attribute))
        return {node.attr for node in nodes if getattr(node.value, "id", "") != name}

    def held_at(self, node: ast.AST) -> Iterator[ast.expr]:
        """Yield what was entered by `with`, or acquired, and is still held at this node."""
        for inner, outer, earlier in self._enclosing(node):
            is_held = isinstance(outer, ast.With | ast.AsyncWith) and inner in outer.body
            # A lock that ends with a `seek` does not protect the `read` that follows.
            if is_held and _called(getattr(outer.body[-1], "value", None)) != "seek":
                yield from (item.context_expr for item in outer.items)
            acquired: list[ast.expr] = []
            for call in (c for line in earlier for c in ast.walk(line) if isinstance(c, ast.Call)):
                if isinstance(call.func, ast.Attribute) and call.func.attr == "acquire":
                    acquired.append(call.func.value)
                elif _called(call) == "release":
                    acquired.clear()
            yield from acquired

    def tested_at(self, node: ast.AST) -> frozenset[str]:
        """Return the names in those tests on the way to a node that depend on no local."""
        tests = []
        for inner, outer, earlier in self._enclosing(node):
            if isinstance(outer, ast.If) and inner is not outer.test:
                tests.append(outer.test)
            ifs = (line for line in earlier if isinstance(line, ast.If))
            tests += [line.test for line in ifs if isinstance(line.body[-1], ast.Return)]
        names: set[str] = set()
        for parts in map(list, map(ast.walk, tests)):
            found = {getattr(n, "id", None) or getattr(n, "attr", None) for n in parts}
            found |= {n.value for n in parts if isinstance(n, ast.Constant)}  # as in `hasattr`
            if not {getattr(n, "id", "") for n in parts} & self._locals - self._self:
                names |= {name for name in found if isinstance(name, str)}
        return frozenset(names)

    def _enclosing(self, node: ast.AST) -> Iterator[tuple[Any, Any, list[Any]]]:
        """Yield each node on the way up, the one above it, and the lines before it there."""
        while (outer := self.above(node)) is not None:
            blocks = [b for _, b in ast.iter_fields(outer) if isinstance(b, list) and node in b]
            is_line = blocks and isinstance(node, ast.stmt)
            yield node, outer, blocks[0][: blocks[0].index(node)] if is_line else []
            node = outer

    def acts(
        self, node: Any, steps: tuple[Any, ...] = (), aliases: frozenset[str] = frozenset()
    ) -> Iterator[Found]:
        """Yield what is done with a mention. `steps` are the items and attributes taken so far."""
        up = self.above(node)
        last = next((s.attr for s in reversed(steps) if isinstance(s, ast.Attribute)), "")
        if not isinstance(getattr(node, "ctx", ast.Load()), ast.Load):
            yield self._assignment(node, steps), node, last
        elif _called(call := self.above(up)) and call.func is up:
            yield from self._method_call(call, steps, aliases, last)
        elif isinstance(up, ast.Attribute | ast.Subscript) and up.value is node:
            yield from self.acts(up, (*steps, up), aliases)
        elif _called(up) in _VIEWING or isinstance(up, ast.BoolOp | ast.IfExp):
            yield from self.acts(up, steps, aliases)
        elif (alias := _alias(node, up)) in self._locals - aliases:
            for use in (name for name in self.names if name.id == alias):
                if isinstance(use.ctx, ast.Load):
                    yield from self.acts(use, steps, aliases | {alias})
                elif isinstance(self.above(use), ast.AugAssign):
                    yield self._in_place(steps), use, last
        elif getattr(up, "arg", "") in ("out", "dst") or (
            _called(up) in _FILLING and up.args[:1] == [node]
        ):
            yield self._in_place(steps), node, last
        else:
            yield self._reading(node, steps), node, last

    def _method_call(
        self, call: Any, steps: tuple[Any, ...], aliases: frozenset[str], last: str
    ) -> Iterator[Found]:
        name = _called(call)
        if name in ("get", "setdefault") and call.args:
            item = ast.Subscript(call.func.value, call.args[0], ast.Load())
            if name == "setdefault":
                yield Act.WRITE if steps or _allocates(call) else Act.REMEMBER, call, last
            yield from self.acts(call, (*steps, item), aliases)
        elif name in _VIEWING:
            yield from self.acts(call, steps, aliases)
        elif name in _COUNTING and isinstance(self.above(call), ast.Expr | ast.BoolOp):
            yield Act.COUNT, call, last
        elif name in _EDITING and not steps:
            yield Act.EDIT, call.func, last
        elif (
            name in _EDITING
            or (name.endswith("_") and not name.endswith("__"))
            or (name in _WRITING and isinstance(self.above(call), ast.Expr))
        ):
            yield self._in_place(steps), call.func, last
        else:
            yield Act.PEEK if name == "fileno" else self._reading(call.func, steps), call.func, last

    def _assignment(self, node: Any, steps: tuple[Any, ...]) -> Act:
        line = self.above(node)
        value = getattr(line, "value", None)
        if not steps:
            mentions = getattr(value, "values", None) or getattr(value, "args", [])
            if ast.unparse(node) in map(ast.unparse, mentions):
                if isinstance(value, ast.BoolOp):
                    return Act.FILL
                return Act.COUNT if _called(value) in ("max", "min") else Act.STORE
            return Act.COUNT if isinstance(line, ast.AugAssign) else Act.STORE
        if len(steps) > 1:
            return self._in_place(steps)
        if isinstance(node.ctx, ast.Del):
            return Act.EDIT
        if isinstance(line, ast.AugAssign) and not _is_slice(node):
            return Act.COUNT
        if self._is_own(node):
            return Act.OWN_ITEM
        if not _has_key(node) or _allocates(value):
            return Act.WRITE
        for _, outer, earlier in self._enclosing(node):
            if any(isinstance(each, ast.If | ast.Try) for each in (outer, *earlier)):
                return Act.REMEMBER
        return Act.EDIT

    def _in_place(self, steps: tuple[Any, ...]) -> Act:
        """The act of changing what these steps lead to."""
        return Act.ITEM if steps and (_has_key(steps[0]) or self._is_own(steps[0])) else Act.WRITE

    def _is_own(self, step: Any) -> bool:
        key = getattr(step, "slice", None)
        first = key.elts[0] if isinstance(key, ast.Tuple) and key.elts else key
        return getattr(first, "id", "") in self._index

    def _reading(self, node: Any, steps: tuple[Any, ...]) -> Act:
        up = self.above(node)
        if steps:
            if not _has_key(steps[0]):
                return Act.READ
            is_tried = any(isinstance(outer, ast.Try) for _, outer, _ in self._enclosing(node))
            return Act.ASK if is_tried or self.above(steps[0]) is None else Act.LOOKUP
        if isinstance(up, ast.Compare) and isinstance(up.ops[0], ast.In | ast.NotIn):
            return Act.READ if up.left is node else Act.ASK
        is_identity = isinstance(up, ast.Compare) and isinstance(up.ops[0], ast.Is | ast.IsNot)
        if _called(up) in ("max", "min") and isinstance(line := self.above(up), ast.Assign):
            is_identity = ast.unparse(line.targets[0]) in map(ast.unparse, up.args)
        if is_identity or _called(up) == "len":
            return Act.PEEK
        if node not in (up.args if isinstance(up, ast.Call) else ()):
            return Act.READ
        return Act.READ | (Act.SEEK if _called(up) == "lseek" else Act.PASS)


def _called(node: Any) -> str:
    """The name of the function or method that a call calls. Empty for any other node."""
    function = node.func if isinstance(node, ast.Call) else None
    return getattr(function, "attr", "") or getattr(function, "id", "")


def assigned_name(node: Any) -> str:
    """Return `y` for the target of `x.y = value` or `x["y"] = value`, or an empty string."""
    if not isinstance(getattr(node, "ctx", None), ast.Store):
        return ""
    name = getattr(node, "attr", None) or getattr(getattr(node, "slice", None), "value", "")
    return name if isinstance(name, str) else ""


def _alias(node: Any, up: Any) -> str:
    """The variable that the node is assigned to, or an empty string."""
    if isinstance(up, ast.Assign) and len(up.targets) == 1:
        return getattr(up.targets[0], "id", "")
    return getattr(up.target, "id", "") if isinstance(up, ast.AnnAssign) else ""


def _is_slice(node: Any) -> bool:
    key = getattr(node, "slice", None)
    parts = key.elts if isinstance(key, ast.Tuple) else [key]
    return any(isinstance(p, ast.Slice) or getattr(p, "value", None) is ... for p in parts)


def _has_key(node: Any) -> bool:
    """Whether this takes one item, under a key that varies."""
    if not isinstance(node, ast.Subscript) or _is_slice(node):
        return False
    return not isinstance(node.slice, ast.Constant | ast.UnaryOp)


def _allocates(node: Any) -> bool:
    return node is not None and any(_called(part) in _ALLOCATING for part in ast.walk(node))


@functools.lru_cache(1024)
def source_of(code: types.CodeType) -> Source | None:
    """Return a function's tree, or None if its file is missing or has been edited."""
    text = "".join(linecache.getlines(code.co_filename))
    for tree in _functions(text).get(code.co_firstlineno, []):
        if getattr(tree, "name", "<lambda>") == code.co_name:
            nodes = list(ast.walk(tree))
            names = {getattr(node, "attr", None) or getattr(node, "id", "") for node in nodes}
            names |= {part for n in nodes for part in _imported(n)}
            # Private names are mangled, and pytest adds some to an `assert`.
            used = {n for n in (*code.co_names, *code.co_freevars) if n[0].isalpha()}
            if used <= names | {"AssertionError"} or any(type(n) is ast.Assert for n in nodes):
                return Source(tree, code)
    return None


def _imported(node: Any) -> list[str]:
    if isinstance(node, ast.alias):
        return [node.name, *node.name.split(".")]
    return [node.module or ""] if isinstance(node, ast.ImportFrom) else []


@functools.lru_cache(16)
def _functions(text: str) -> dict[int, list[Any]]:
    """A file's functions, by the line that Python gives as their first."""
    found: dict[int, list[Any]] = {}
    try:
        tree = ast.parse(text)
    except (SyntaxError, ValueError):
        return found
    for node in ast.walk(tree):
        if isinstance(node, _FUNCTIONS):
            first = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
            found.setdefault(first, []).append(node)
    return found
