"""An object's bytes, wherever it is."""

from typing import cast

import numpy as np

from ebbtide._errors import ObjectGone
from ebbtide.ray._objects.home import Place
from ebbtide.ray._objects.link import Link, with_link
from ebbtide.ray._objects.packing import Bytes, aligned_bytes


def read(place: Place | bytes | Bytes, writable: bool, timeout: float | None) -> Bytes:
    """Read-only, or the caller's own."""
    if not isinstance(place, Place):
        data = aligned_bytes(len(place))
        data[:] = np.frombuffer(place, np.uint8)
        data.flags.writeable = writable
        return data

    def view(link: Link) -> Bytes:
        store = link.store(place.tenant)
        if place.home != link.home and place.key not in store:
            link.pull(place, timeout)
        try:
            return cast(Bytes, store.get(place.key, writable=writable))
        except KeyError:
            raise ObjectGone("the object has been freed") from None

    return with_link(view)
