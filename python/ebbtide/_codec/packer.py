"""What one pickle collects, and the policy that its reducers follow."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from typing import Any, TypeAlias

from ebbtide._native import Ref

Reducer: TypeAlias = Callable[[Any, "Packer"], Any]

# From this size a part is an object of its own, so that it is freed on its own.
LARGE_BYTES = 64 * 1024
# Below this, bytes are quicker through a pipe.
SMALL_BYTES = 4096

_NOTHING = bytearray()


class Call:
    """Unpickles as the result of a call."""

    __slots__ = ("_reduced",)

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._reduced = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


def same(value: Any) -> Any:
    return value


class Packer:
    """As it is, the policy for storing a value whole. Subclasses change the class attributes."""

    # Whether the bytes of arrays, and of tensors, become parts.
    takes_arrays = takes_tensors = True
    # Smaller plain arrays stay in the pickle.
    min_array_bytes = 0
    # In a pipe's place, an array must arrive as this protocol of pickle would leave it.
    imitated_protocol: int | None = None
    # As on torch's queues: a tensor that is shared stays so, and a plain one loses its attributes.
    imitates_torch_queues = False
    # Whether memory from `Lane.reserve` goes as it is.
    sends_in_place = False
    # Whether a tensor's copy must survive a resize that another thread has under way.
    guards_storages = True
    # Whether views of a store go by reference, in place of all the above.
    refers_to_views = False

    def __init__(self) -> None:
        # The first will be the pickle.
        self.parts: list[Any] = [None]
        self.refs: list[Ref] = []
        # By address. They are settled last, when it is known which of their bytes are in use.
        self.storages: dict[int, Any] = {}
        # Those that leave nothing to settle.
        self.small_cells: dict[int, list[Any]] = {}
        self._marks: dict[int, tuple[pickle.PickleBuffer, Any]] = {}

    def reduce(self, value: Any, reducer: Reducer) -> Any:
        """Applies the table's reducer. `NotImplemented` leaves the value to the pickler."""
        return reducer(value, self)

    def reduce_ref(self, ref: Ref) -> Any:
        """A plain pickle, which whoever stores the parts must keep alive."""
        self.refs.append(ref)
        return NotImplemented

    def refer_to_storage(self, storage: Any) -> tuple[Any, ...] | None:
        """For `refers_to_views`: a reference to a copy of a storage that is no view."""
        return None

    def takes_buffer(self, buffer: memoryview) -> bool:
        """Whether a buffer that a class hands over by protocol 5 becomes a part."""
        return True

    def room(self, nbytes: int) -> Any:
        """Memory to fill, and then to make a part."""
        return bytearray(nbytes)

    def part(self, source: Any) -> pickle.PickleBuffer:
        """Pickle this once, and it unpickles as the part that `source` has become."""
        mark = pickle.PickleBuffer(_NOTHING)
        self._marks[id(mark)] = mark, source
        return mark

    def on_buffer(self, buffer: pickle.PickleBuffer) -> bool:
        """The pickler's `buffer_callback`, which returns whether the buffer stays in the pickle."""
        if marked := self._marks.pop(id(buffer), None):
            self.parts.append(marked[1])
            return False
        if is_taken := self.takes_buffer(raw := buffer.raw()):
            self.parts.append(raw)
        return not is_taken
