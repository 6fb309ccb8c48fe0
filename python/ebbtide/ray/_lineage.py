"""Makes a lost block again where Ray will not, because it still has the block's stub.

That is so when only the store was lost, or when the stub had been copied to another node.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ray

from ebbtide._errors import ObjectGone

# `rerun(output, args, kwargs)` submits a task again. It returns refs by output, that one at least.
Rerun = Callable[[int, list[Any], dict[str, Any]], dict[int, Any]]

# An object's id ends in its number within its task, and `ray.put` counts from here.
_FIRST_PUT = 100_000_000


@dataclass(frozen=True, slots=True)
class _Output:
    recipe: "Recipe | None"
    number: int


@dataclass(frozen=True, slots=True)
class _Input:
    id: bytes


class Lineage:
    """The recipes of one execution. Like Ray's own, they keep no task's output alive."""

    def __init__(self, executor: Any) -> None:
        self._executor = weakref.ref(executor)
        self._outputs: dict[bytes, _Output] = {}

    def recipe(self, rerun: Rerun, args: Any, kwargs: Any) -> "Recipe":
        return Recipe(self, rerun, _mapped(self._source_of, (list(args or ()), kwargs or {})))

    def add(self, id: bytes, recipe: "Recipe | None", number: int) -> None:
        self._outputs[id] = _Output(recipe, number)

    def remove(self, id: bytes) -> None:
        self._outputs.pop(id, None)

    def input(self, id: bytes) -> Any:
        """One of the blocks that the execution started from."""
        for operator in getattr(self._executor(), "_topology", None) or ():
            for bundle in getattr(operator, "_input_data", None) or ():
                for ref in bundle.block_refs:
                    if ref.binary() == id:
                        return ref
        raise ObjectGone("an input of its task is no longer at hand")

    def _source_of(self, value: Any) -> Any:
        if not isinstance(value, ray.ObjectRef):
            return value
        id = value.binary()
        # What was put cannot be made again, so Ray keeps it for the same reason.
        is_put = int.from_bytes(id[-4:], "little") > _FIRST_PUT
        return value if is_put else self._outputs.get(id) or _Input(id)


@dataclass(frozen=True, slots=True, eq=False)
class Recipe:
    lineage: Lineage
    rerun: Rerun
    arguments: tuple[list[Any], dict[str, Any]]


def remake(recipe: Recipe | None, output: int) -> dict[int, Any]:
    """Submits the task again, after those that made its inputs. The outputs go to Ray's store."""
    made: dict[Recipe, dict[int, Any]] = {}

    def outputs_of(recipe: Recipe | None, output: int) -> dict[int, Any]:
        if recipe is None:
            raise ObjectGone("its task, or one that made its input, cannot be run again")

        def ref_for(value: Any) -> Any:
            if isinstance(value, _Output):
                return outputs_of(value.recipe, value.number)[value.number]
            return recipe.lineage.input(value.id) if isinstance(value, _Input) else value

        if output not in made.setdefault(recipe, {}):
            made[recipe] |= recipe.rerun(output, *_mapped(ref_for, recipe.arguments))
        return made[recipe]

    try:
        return outputs_of(recipe, output)
    finally:
        # The functions above form a cycle, which would keep the inputs until a collection.
        made.clear()


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)([_mapped(function, item) for item in value])
    if type(value) is dict:
        return {key: _mapped(function, item) for key, item in value.items()}
    return function(value)
