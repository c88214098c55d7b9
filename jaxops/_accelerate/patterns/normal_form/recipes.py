"""Deferred computations on the variables of a jaxpr, which run when a replacement is traced."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from jax.extend.core import Literal, Var

from jaxops._accelerate.graph import Atom, Equation
from jaxops._accelerate.rewrite import Replacement


class Recipe(NamedTuple):
    """A deferred call. Its arguments may hold variables and other recipes, in nested tuples."""

    function: Callable[..., Any]
    args: tuple


class _Operand(NamedTuple):
    position: int


def later(function: Callable[..., Any], *args: Any) -> Recipe:
    """Makes a `Recipe`.

    The arguments that are not variables must be hashable, so that equal sites can share a trace.
    """
    return Recipe(function, args)


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    if not isinstance(value, tuple):
        return value
    return getattr(value, "_make", tuple)(map(function, value))


def _run(recipe: Recipe, *operands: Any) -> Any:
    @functools.cache
    def result(recipe: Recipe) -> Any:
        return recipe.function(*map(filled, recipe.args))

    def filled(value: Any) -> Any:
        if isinstance(value, _Operand):
            return operands[value.position]
        return result(value) if isinstance(value, Recipe) else _mapped(filled, value)

    return result(recipe)


def replacement(eqn: Equation, recipe: Recipe) -> Replacement:
    """The `Replacement` that runs a recipe. Its operands are the variables in the recipe."""
    operands: dict[int, tuple[_Operand, Atom]] = {}

    def numbered(value: Any) -> Any:
        if isinstance(value, Var | Literal):
            return operands.setdefault(id(value), (_Operand(len(operands)), value))[0]
        return _mapped(numbered, value)

    options = numbered(recipe)
    return Replacement(eqn, _run, options, [atom for _, atom in operands.values()])
