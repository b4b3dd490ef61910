"""A user's function with the values that it reads, held as they are now: as an object, and as source."""

import argparse
import ast
import copy
import dataclasses
import functools
import inspect
import itertools
import sys
import sysconfig
import textwrap
import types
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from mxlab.errors import InputError

MOST_WRITTEN_VALUES = 2**14
_LIBRARIES = tuple(sysconfig.get_path(kind) for kind in ("stdlib", "purelib", "platlib"))


def _own(value: Any) -> types.FunctionType | None:
    """The plain function that the user wrote, if the value is one, with or without `jit`."""
    plain = getattr(value, "__wrapped__", value) if isinstance(value, jax.stages.Wrapped) else value
    if isinstance(plain, types.FunctionType) and not plain.__code__.co_filename.startswith(_LIBRARIES):
        return plain
    return None


def _is_wrapper(value: Any, layers: int = 8) -> bool:
    """A library's function, such as the one that vmap returns, that holds one of the user's in a cell."""
    if not isinstance(value, types.FunctionType) or not layers:
        return False
    held = inspect.getclosurevars(value).nonlocals.values()
    return any(_own(inner) or _is_wrapper(inner, layers - 1) for inner in held)


def _is_record(value: Any) -> bool:
    """Such as a namespace or a dataclass of settings."""
    is_record = isinstance(value, types.SimpleNamespace | argparse.Namespace) or dataclasses.is_dataclass(value)
    return is_record and not isinstance(value, type) and hasattr(value, "__dict__")


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _names(inner)


def _globals_read(function: types.FunctionType) -> dict[str, Any]:
    return {name: function.__globals__[name] for name in _names(function.__code__) if name in function.__globals__}


def _frozen_cell(cell: types.CellType, within: tuple[Any, ...]) -> types.CellType:
    try:
        contents = cell.cell_contents
    except ValueError:
        raise InputError("a function reads a name that isn't set yet; define it after all that it uses") from None
    return types.CellType(frozen(contents, within))


def frozen(value: Any, within: tuple[Any, ...] = ()) -> Any:
    """A copy that later changes to its variables, arrays and helper functions don't reach."""
    if isinstance(value, np.ndarray):
        return value.copy()
    if type(value) in (list, tuple):
        return type(value)(frozen(item, within) for item in value)
    if type(value) is dict:
        return {key: frozen(item, within) for key, item in value.items()}
    if isinstance(value, dict):
        mapping = copy.copy(value)
        mapping.update(frozen(dict(value), within))
        return mapping
    if isinstance(value, functools.partial):
        return functools.partial(frozen(value.func, within), *frozen(value.args), **frozen(value.keywords))
    if _is_record(value) and not any(value is outer for outer in within):
        twin = copy.copy(value)
        vars(twin).update(frozen(vars(value), (*within, value)))
        return twin
    function = _own(value) or (value if _is_wrapper(value) else None)
    if function is None or any(function is outer for outer in within):
        return value
    within = (*within, function)
    cells = tuple(_frozen_cell(cell, within) for cell in function.__closure__ or ())
    scope = frozen(_globals_read(function), within) if _own(value) else function.__globals__
    defaults = frozen(function.__defaults__, within)
    twin = types.FunctionType(function.__code__, scope, function.__name__, defaults, cells)
    vars(twin).update(frozen(vars(function), within))
    twin.__kwdefaults__ = frozen(function.__kwdefaults__, within)
    return twin


def _syntax(code: types.CodeType) -> ast.FunctionDef | ast.Lambda:
    """The definition that the code came from. A line may hold several."""
    spans = [p for p in code.co_positions() if None not in p and p[2:] != (0, 0)]

    def holds_code(node: ast.FunctionDef | ast.Lambda) -> bool:
        if isinstance(node, ast.FunctionDef):
            first = node.decorator_list[0].lineno if node.decorator_list else node.lineno
            return (node.name, first) == (code.co_name, code.co_firstlineno)
        start, end = (node.lineno, node.col_offset), (node.end_lineno, node.end_col_offset)
        return code.co_name == "<lambda>" and all(start <= (p[0], p[2]) and (p[1], p[3]) <= end for p in spans)

    nodes = ast.walk(ast.parse("".join(inspect.findsource(code)[0])))
    return [node for node in nodes if isinstance(node, ast.FunctionDef | ast.Lambda) and holds_code(node)][-1]


class _Writer:
    """Writes each function inside a maker of its own, so that names from different scopes can't meet."""

    def __init__(self, prefix: str, may_guess: bool) -> None:
        self.may_guess, self.values = may_guess, 0
        self.makers: list[str] = []
        self.names = (f"{prefix}_{number}" for number in itertools.count(1))

    def expression(self, value: Any) -> str:
        if function := _own(value):
            return self._maker(function)
        if _is_wrapper(value):
            if not self.may_guess:
                raise LookupError
            return f"jax.vmap({self.expression(inspect.unwrap(value))})"
        if _is_record(value):
            return f"types.SimpleNamespace(**{self.expression(vars(value))})"
        if isinstance(value, functools.partial):
            parts = map(self.expression, (value.func, value.args, value.keywords))
            return "functools.partial({}, *{}, **{})".format(*parts)
        if isinstance(value, np.ndarray | np.generic | jax.Array):
            self.values += value.size
            if self.values > MOST_WRITTEN_VALUES:
                raise LookupError
            library = "jax.numpy" if isinstance(value, jax.Array) else "numpy"
            return f"{library}.array({self.expression(value.tolist())}, {value.dtype.name!r})"
        if isinstance(value, list | tuple):
            items = "".join(f"{self.expression(item)}, " for item in value)
            return f"[{items}]" if isinstance(value, list) else f"({items})"
        if isinstance(value, dict):
            return "{" + ", ".join(f"{key!r}: {self.expression(item)}" for key, item in value.items()) + "}"
        if isinstance(value, float) and not np.isfinite(value):
            return f"float('{value}')"
        if value is None or isinstance(value, int | float | str):
            return repr(value)
        if isinstance(value, types.ModuleType):
            return f"importlib.import_module({value.__name__!r})"
        return f"{self.expression(sys.modules[value.__module__])}.{value.__name__}"

    def _maker(self, function: types.FunctionType) -> str:
        node, name = copy.deepcopy(_syntax(function.__code__)), next(self.names)
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        read = _globals_read(function) | {own: cell.cell_contents for own, cell in cells}
        used = {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}
        node.args.defaults = [ast.Name(self.expression(value)) for value in function.__defaults__ or ()]
        keywords = function.__kwdefaults__ or {}
        node.args.kw_defaults = [ast.Name(self.expression(keywords.get(own.arg))) for own in node.args.kwonlyargs]
        for argument in (part for part in ast.walk(node.args) if isinstance(part, ast.arg)):
            argument.annotation = None
        if isinstance(node, ast.FunctionDef):
            node.decorator_list, node.returns = [], None
            body = f"{ast.unparse(node)}\nreturn {node.name}"
        else:
            body = f"return {ast.unparse(node)}"
        # As defaults, the values are worked out before their own names hide the script's imports.
        values = ", ".join(f"{own}={self.expression(value)}" for own, value in read.items() if own in used)
        self.makers.append(f"def {name}({values}):\n{textwrap.indent(body, '    ')}\n")
        return f"{name}()"


def as_source(function: Any, name: str, is_the_same: Callable[[Any], bool] | None = None) -> str:
    """Python that stands alone and gives the function this name; empty if there is no telling how it was written.

    A library's wrapper is taken for a plain `vmap` only where `is_the_same` can confirm that.
    """
    writer, scope = _Writer(f"make_{name}", is_the_same is not None), dict[str, Any]()
    try:
        last = f"{name} = {writer.expression(function)}\n"
        source = "\n".join(["import functools, importlib, types, jax, numpy\n", *writer.makers, last])
        exec(source, scope)
        return source if is_the_same is None or is_the_same(scope[name]) else ""
    except Exception:  # as the user's function may raise
        return ""
