"""The other stores, each set up as its own documentation advises."""

import contextlib
import ctypes
import functools
import itertools
import os
import warnings
from collections.abc import Callable, Iterator
from multiprocessing.shared_memory import SharedMemory
from typing import Any, NamedTuple

import numpy as np

import ebbtide
from harness import GIB


def _iceoryx2_service(number: int) -> Any:
    import iceoryx2

    iceoryx2.set_log_level(iceoryx2.LogLevel.Error)
    node = iceoryx2.NodeBuilder.new().create(iceoryx2.ServiceType.Ipc)
    builder = node.service_builder(iceoryx2.ServiceName.new(f"bench/{os.getpid()}/{number}"))
    return builder.publish_subscribe(iceoryx2.Slice[ctypes.c_uint8]).open_or_create()


def iceoryx2_round_trips(array: np.ndarray) -> tuple[Callable[[], None], Callable[[], None]]:
    """From an array to an array, and from a known address to a sample that is never looked at.

    Neither carries a dtype or a shape, and both use memory that is allocated once.
    """
    service = _iceoryx2_service(array.nbytes)
    publisher = service.publisher_builder().initial_max_slice_len(array.nbytes).create()
    subscriber = service.subscriber_builder().create()
    address, nbytes, copy = array.ctypes.data, array.nbytes, ctypes.memmove
    at, view, dtype = (ctypes.c_uint8 * nbytes).from_address, np.frombuffer, array.dtype

    def arrays(_keep: object = service) -> None:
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


class Peer(NamedTuple):
    # For an array, a call that puts it, gets it and releases it.
    round_trip: Callable[[np.ndarray], Callable[[], object]]
    # Puts an array so many times, and then releases them all.
    burst: Callable[[np.ndarray, int], object]


def _peer(
    put: Callable[[np.ndarray], Any],
    get: Callable[[Any], object],
    free: Callable[[Any], object] = id,
) -> Peer:
    def round_trip(array: np.ndarray) -> None:
        handle = put(array)
        get(handle)
        free(handle)

    def burst(array: np.ndarray, count: int) -> None:
        for handle in [put(array) for _ in range(count)]:
            free(handle)

    return Peer(lambda array: functools.partial(round_trip, array), burst)


@contextlib.contextmanager
def ebbtide_store() -> Iterator[Peer]:
    with ebbtide.connect(limit="4GiB") as store:
        yield Peer(lambda array: lambda: store.get(store.put(array)), _peer(store.put, id).burst)


@contextlib.contextmanager
def ray_store() -> Iterator[Peer]:
    with local_ray() as ray:
        yield _peer(ray.put, ray.get)


@contextlib.contextmanager
def iceoryx2_store() -> Iterator[Peer]:
    publishers = []

    def burst(array: np.ndarray, count: int) -> None:
        builder = _iceoryx2_service(0).publisher_builder().max_loaned_samples(count)
        publishers.append(builder.initial_max_slice_len(array.nbytes).create())
        samples = [publishers[-1].loan_slice_uninit(array.nbytes) for _ in range(count)]
        for sample in samples:
            ctypes.memmove(sample.payload_ptr, array.ctypes.data, array.nbytes)
            sample.assume_init().send()

    yield Peer(lambda array: iceoryx2_round_trips(array)[0], burst)


@contextlib.contextmanager
def plasma_store() -> Iterator[Peer]:
    """Raw buffers, which is its fastest way. They carry no dtype or shape."""
    warnings.simplefilter("ignore", DeprecationWarning)
    from pyarrow import plasma

    with plasma.start_plasma_store(4 * GIB) as (socket, _):
        client, numbers = plasma.connect(socket), itertools.count(1)

        def put(array: np.ndarray) -> Any:
            name = plasma.ObjectID(next(numbers).to_bytes(20, "little"))
            np.frombuffer(client.create(name, array.nbytes), np.uint8)[...] = array
            client.seal(name)
            return [name]

        yield _peer(
            put, lambda names: np.frombuffer(client.get_buffers(names)[0], np.uint8), client.delete
        )


@contextlib.contextmanager
def vineyard_store(*, trims: bool) -> Iterator[Peer]:
    """Raw blobs, which is its fastest way. They carry no dtype or shape."""
    import vineyard
    from vineyard.deploy.local import start_vineyardd

    with start_vineyardd(meta="local", size="4Gi", rpc=False) as (_, socket, _):
        client = vineyard.connect(socket)

        def put(array: np.ndarray) -> Any:
            blob = client.create_blob(array.nbytes)
            blob.copy(0, array.ctypes.data, array.nbytes)
            return blob.seal(client).id

        yield _peer(
            put,
            lambda blob: np.frombuffer(client.get_blob(blob), np.uint8),
            lambda blob: client.delete(blob, memory_trim=trims),
        )


@contextlib.contextmanager
def shared_memory_segments() -> Iterator[Peer]:
    def put(array: np.ndarray) -> SharedMemory:
        segment = SharedMemory(create=True, size=array.nbytes)
        np.ndarray(array.nbytes, np.uint8, segment.buf)[...] = array
        segment.close()
        return segment

    yield _peer(put, lambda segment: SharedMemory(segment.name).close(), SharedMemory.unlink)
