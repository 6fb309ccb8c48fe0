"""The other stores, each set up as its own documentation advises."""

import contextlib
import ctypes
import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from harness import GIB


def iceoryx2_round_trips(array: np.ndarray) -> tuple[Callable[[], None], Callable[[], None]]:
    """From an array to an array, and from a known address to a sample that is never looked at.

    Neither carries a dtype or a shape, and both use memory that is allocated once.
    """
    import iceoryx2

    iceoryx2.set_log_level(iceoryx2.LogLevel.Error)
    node = iceoryx2.NodeBuilder.new().create(iceoryx2.ServiceType.Ipc)
    name = iceoryx2.ServiceName.new(f"bench/{os.getpid()}/{array.nbytes}")
    service = (
        node.service_builder(name)
        .publish_subscribe(iceoryx2.Slice[ctypes.c_uint8])
        .open_or_create()
    )
    publisher = service.publisher_builder().initial_max_slice_len(array.nbytes).create()
    subscriber = service.subscriber_builder().create()
    address, nbytes, copy = array.ctypes.data, array.nbytes, ctypes.memmove
    at, view, dtype = (ctypes.c_uint8 * nbytes).from_address, np.frombuffer, array.dtype

    def arrays(_keep: object = (node, service)) -> None:
        sample = publisher.loan_slice_uninit(nbytes)
        view(at(sample.payload_ptr), dtype)[...] = array
        sample.assume_init().send()
        received = subscriber.receive()
        view(at(received.payload_ptr), dtype)
        received.delete()

    def pointers() -> None:
        sample = publisher.loan_slice_uninit(nbytes)
        copy(sample.payload_ptr, address, nbytes)
        sample.assume_init().send()
        subscriber.receive().delete()

    return arrays, pointers


@contextlib.contextmanager
def local_ray() -> Iterator[Any]:
    import ray

    ray.init(
        num_cpus=1, object_store_memory=4 * GIB, include_dashboard=False, logging_level="error"
    )
    try:
        yield ray
    finally:
        ray.shutdown()
