"""Gives the extension what it needs of the package, so that it imports no module by name."""

import pickle
from types import SimpleNamespace
from typing import Any

from ebbtide import _errors, _native
from ebbtide._codec import values
from ebbtide._native import Buffer
from ebbtide._process import forks, job, origin
from ebbtide._transport import lane, spawning


def _pin_part(part: Buffer, writable: bool) -> Buffer | memoryview:
    # Only now, since most programs never pin.
    with forks.loading:
        from ebbtide.cuda import views

    return views.pin_part(part, writable)


def _pin_plain(value: Any, writable: bool) -> Any:
    if isinstance(value, bytes):
        return value
    order = "F" if value.flags.fnc else "C"
    return type(value)(value.shape, value.dtype, _pin_part(value.base, writable), 0, None, order)


def connect_the_parts() -> None:
    hooks = SimpleNamespace(
        errors=_errors,
        loading=forks.loading,
        current_job=job.current,
        find_caller=origin.caller,
        note_fallback=lane.note_fallback,
        pack=values.pack,
        loads=pickle.loads,
        describe_array=values.describe_array,
        pack_empty_array=values.pack_empty_array,
        pin_plain=_pin_plain,
        pin_part=_pin_part,
        load_ref=_native.load_ref,
        rejoin=_native.rejoin,
    )
    _native.set_hooks(hooks)
    spawning.patch_process_start()
