"""The rules of pinning, against the stand-in driver. Each test has a process of its own."""

import contextlib
import math
import os
import re
import sys
import threading
import types
import warnings

import numpy as np
import pytest

import ebbtide
import guards
import stand_in
from actors import Actor
from ebbtide.cuda import captures, pinner
from ebbtide.cuda.patience import Patience
from planting import dashboard_of, fetch, in_a_box
from support import (
    ALLOWANCE_BYTES,
    EBBTIDE,
    MIB,
    PATIENCE,
    eventually,
    keeper_of,
    kernel_bytes,
    kill_keeper,
    run,
    started,
)

BYTES = 16 * MIB


@pytest.fixture
def with_gpu(store, fork):
    """Runs a function of a stand-in GPU, and returns what it returns."""
    return lambda function: fork(lambda: function(stand_in.Gpu())).finish()


@pytest.fixture
def never_idle(monkeypatch):
    """Blocks stay registered until they are recalled, however long the machine stalls."""
    monkeypatch.setattr("ebbtide.cuda.patience.IDLE_SECONDS", math.inf)
    monkeypatch.setattr("ebbtide.cuda.patience.SURPLUS_SECONDS", math.inf)


def filled(value, nbytes=BYTES):
    return np.full(nbytes, value, np.uint8)


def pinned(store, value, **options):
    """A view, which is all that holds its object."""
    return store.get(store.put(filled(value)), pinned=True, **options)


def send(gpu, array, **options):
    assert gpu.pages_at(array.ctypes.data)
    gpu.copy(array.ctypes.data, array.nbytes, **options)


def await_no_objects(store):
    assert eventually(lambda: store.stats()["objects"] == 0, PATIENCE)


@contextlib.contextmanager
def one_warning(text):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        # The collector may come upon what earlier tests left open.
        warnings.simplefilter("ignore", ResourceWarning)
        yield
    assert [text in str(warning.message) for warning in caught] == [True]


@pytest.mark.usefixtures("never_idle")
def test_a_block_is_registered_once_and_shows_each_object_in_place(store, with_gpu):
    def scenario(gpu):
        for value in range(20):
            view = pinned(store, value)
            assert (view == value).all() and not view.flags.writeable
            send(gpu, view)
            del view
            await_no_objects(store)
        assert BYTES <= store.stats()["pinned_bytes"] < BYTES + MIB
        assert kernel_bytes(keeper_of(store)) < BYTES + ALLOWANCE_BYTES
        return gpu.calls["cuMemHostRegister_v2"], gpu.synchronize()

    assert with_gpu(scenario) == (1, set())


@pytest.mark.usefixtures("never_idle")
@pytest.mark.parametrize("is_guarded", [True, False])
def test_a_block_is_unregistered_before_it_is_punched(store, with_gpu, is_guarded):
    def scenario(gpu):
        if not is_guarded:
            guards.without_pins()
        send(gpu, pinned(store, 1))
        await_no_objects(store)
        store.trim()
        if is_guarded:
            # A trim waits only 0.5 s for the block that it recalls.
            assert eventually(lambda: not store.stats()["pinned_bytes"], PATIENCE)
            store.trim()
            assert kernel_bytes(keeper_of(store)) < ALLOWANCE_BYTES
        gpu.synchronize()
        send(gpu, pinned(store, 2))
        return gpu.synchronize()

    faults = with_gpu(scenario)
    assert faults == set() if is_guarded else "punched while registered" in faults


@pytest.mark.usefixtures("never_idle")
@pytest.mark.parametrize("device", [0, 1])
@pytest.mark.parametrize("is_guarded", [True, False])
def test_a_block_is_not_reused_until_its_copy_has_ended(store, with_gpu, is_guarded, device):
    def scenario(gpu):
        if not is_guarded:
            guards.without_fences()
        # The drop returns although the copy never ends, on a device that may be new to us.
        send(gpu, pinned(store, 1), seconds=1e6, device=device)
        if is_guarded:
            assert eventually(lambda: gpu.calls["cuEventQuery"] > 5, PATIENCE)
            store.trim()
        else:
            await_no_objects(store)
        store.put(filled(2))
        faults = gpu.synchronize()
        await_no_objects(store)
        return faults

    assert with_gpu(scenario) == (set() if is_guarded else {"reused during a copy"})


def test_a_fork_leaves_the_pages_of_a_pinned_view_alone(store, with_gpu):
    def scenario(gpu):
        view, shared = pinned(store, 1, writable=True), pinned(store, 5)

        def child():
            view[:MIB] = 9
            yield
            yield set(view[:MIB]), set(view[-MIB:]), set(shared[:MIB]), int(pinned(store, 7)[0])

        actor = Actor(child)
        actor.step()
        assert (view == 1).all()
        view[MIB : 2 * MIB] = 2
        send(gpu, view)
        faults = gpu.synchronize()
        view = shared = None
        assert eventually(lambda: not pinner.of_this_process()._leases, PATIENCE)
        store.trim()
        store.put(filled(3))
        assert actor.step() == ({9}, {1}, {5}, 7)
        actor.kill()
        return faults

    assert with_gpu(scenario) == set()


def test_registering_an_ordinary_received_view_would_not_survive_a_fork(store, with_gpu):
    def scenario(gpu):
        queue = ebbtide.Queue(store=store)
        queue.put(filled(1))
        view = queue.get()
        start = view.ctypes.data - view.ctypes.data % stand_in.PAGE
        gpu.registered[start] = stand_in.Pages(start, BYTES + stand_in.PAGE)
        assert not gpu.synchronize()
        Actor(lambda: None).finish()
        view[:] = 2
        gpu.copy(view.ctypes.data, MIB)
        return gpu.synchronize()

    assert with_gpu(scenario) == {"copy-on-write while registered", "read an old page"}


def test_writers_get_pinned_copies_and_small_values_are_as_usual(store, with_gpu):
    def scenario(gpu):
        columns = np.asfortranarray(np.arange(MIB).reshape(1024, 1024))
        ref = store.put({"columns": columns, "text": "a"})
        reader, writer = (store.get(ref, pinned=True, writable=w)["columns"] for w in (False, True))
        writer += 1
        send(gpu, reader)
        send(gpu, writer)
        assert (reader == columns).all() and (writer == columns + 1).all()
        assert (store.get(store.put(columns), pinned=True) == columns).all()
        assert store.get(store.put(b"x" * MIB), pinned=True) == b"x" * MIB
        small = store.get(store.put(filled(4, 100)), pinned=True, writable=True)
        assert small.flags.writeable and small.sum() == 400 and not gpu.pages_at(small.ctypes.data)
        return gpu.synchronize()

    assert with_gpu(scenario) == set()


def test_memory_and_the_thread_go_when_the_program_is_idle(store, with_gpu):
    def scenario(gpu):
        send(gpu, pinned(store, 1))
        assert eventually(lambda: kernel_bytes(keeper_of(store)) < ALLOWANCE_BYTES, 5)
        assert not gpu.registered
        assert eventually(lambda: threading.active_count() == 1, PATIENCE)
        return gpu.synchronize()

    assert with_gpu(scenario) == set()


@pytest.mark.usefixtures("never_idle")
def test_a_stopped_process_keeps_its_pins_and_a_killed_one_does_not(store, fork):
    def pin_one():
        stand_in.Gpu()
        pinned(store, 1)
        await_no_objects(store)
        yield

    actor = fork(pin_one)
    actor.step()
    actor.stop()
    store.trim()
    assert kernel_bytes(keeper_of(store)) >= store.stats()["pinned_bytes"] >= BYTES
    actor.kill()
    store.trim()
    assert store.stats()["pinned_bytes"] == 0 and kernel_bytes(keeper_of(store)) < ALLOWANCE_BYTES


def test_beyond_the_limit_views_are_ordinary(store, with_gpu):
    def scenario(gpu):
        os.environ["EBBTIDE_PIN_LIMIT"] = "40MiB"
        with one_warning("limit of 40 MiB"):
            views = [pinned(store, value) for value in range(4)]
        assert [view[-1] for view in views] == [0, 1, 2, 3]
        assert store.stats()["pinned_bytes"] <= 40 * MIB
        return [gpu.pages_at(view.ctypes.data) is not None for view in views]

    assert with_gpu(scenario) == [True, True, False, False]


@pytest.mark.parametrize("name", ["cuMemHostRegister_v2", "cuCtxRecordEvent"])
def test_a_driver_that_refuses_or_is_too_old_gives_one_warning(store, with_gpu, name):
    def scenario(gpu):
        if name == "cuCtxRecordEvent":
            delattr(gpu.library, name)
        gpu.failing[name] = stand_in.OUT_OF_MEMORY
        with one_warning(name):
            assert [pinned(store, value)[-1] for value in range(3)] == [0, 1, 2]
        return store.stats()["pinned_bytes"], gpu.registered

    assert with_gpu(scenario) == (0, {})


def is_pinned_again(store, gpu):
    return eventually(lambda: gpu.pages_at(pinned(store, 3).ctypes.data), PATIENCE)


def await_nothing_pinned(store, gpu):
    await_no_objects(store)
    assert eventually(lambda: store.trim() or not store.stats()["pinned_bytes"], PATIENCE)
    assert not gpu.registered and not gpu.events


@pytest.mark.parametrize(
    "name", ["cuCtxPushCurrent_v2", "cuEventCreate", "cuCtxRecordEvent", "cuEventQuery"]
)
def test_an_object_is_held_until_a_failing_driver_says_that_its_copy_has_ended(
    store, with_gpu, name
):
    def scenario(gpu):
        send(gpu, view := pinned(store, 1), seconds=1e6)
        with one_warning(name):
            gpu.failing[name], calls = stand_in.INVALID_HANDLE, gpu.calls[name]
            del view
            assert eventually(lambda: gpu.calls[name] > calls + 2, PATIENCE)
        store.trim()
        store.put(filled(2))
        assert store.stats()["objects"] == 1
        gpu.synchronize()
        gpu.failing.clear()
        assert is_pinned_again(store, gpu)
        await_nothing_pinned(store, gpu)
        return gpu.synchronize()

    assert with_gpu(scenario) == set()


@pytest.mark.parametrize(
    "name", ["cuDeviceGetAttribute", "cuMemHostRegister_v2", "cuMemHostUnregister"]
)
def test_pinning_goes_on_after_an_error(store, with_gpu, name):
    def scenario(gpu):
        gpu.failing[name] = stand_in.OUT_OF_MEMORY
        with one_warning(name):
            assert pinned(store, 1)[0] == 1
            assert eventually(lambda: store.trim() or gpu.calls[name], PATIENCE)
            with captures.lock:
                gpu.failing.clear()
        assert is_pinned_again(store, gpu)
        await_nothing_pinned(store, gpu)
        return gpu.synchronize()

    assert with_gpu(scenario) == set()


def test_readers_get_pinned_copies_if_a_device_cannot_register_read_only_memory(store, with_gpu):
    def scenario(gpu):
        gpu.without_read_only.add(1)
        with warnings.catch_warnings(record=True) as caught:
            views = [pinned(store, 1), *store.get(store.put([filled(1)]), pinned=True)]
        for view in views:
            assert (view == 1).all() and not view.flags.writeable
            send(gpu, view, seconds=1e6)
        del view, views
        assert eventually(lambda: gpu.calls["cuEventQuery"] > 5, PATIENCE)
        store.put(filled(2))
        faults = gpu.synchronize()
        await_nothing_pinned(store, gpu)
        return caught, faults

    assert with_gpu(scenario) == ([], set())


def test_a_capture_on_a_blocking_stream_is_waited_for(store, with_gpu):
    def scenario(gpu):
        gpu.capturing = "blocking"
        send(gpu, pinned(store, 1))
        assert eventually(lambda: gpu.calls["cuStreamIsCapturing"] > 2, PATIENCE)
        assert store.stats()["objects"] == 1
        gpu.capturing = None
        await_nothing_pinned(store, gpu)
        return gpu.synchronize()

    assert with_gpu(scenario) == set()


def test_a_program_with_jax_on_the_gpu_keeps_its_captures(store, with_gpu):
    def scenario(gpu):
        early = pinned(store, 1)
        sys.modules["jax_cuda12_plugin"] = types.ModuleType("jax_cuda12_plugin")
        gpu.capturing = "non-blocking"
        with one_warning("JAX"):
            view = pinned(store, 2)
        assert (view == 2).all() and not gpu.pages_at(view.ctypes.data)
        del early, view
        assert eventually(lambda: not pinner.of_this_process()._leases, PATIENCE)
        with captures.lock:
            return gpu.synchronize()

    assert with_gpu(scenario) == set()


def test_a_capture_that_nothing_told_of_ends_pinning_and_leaves_nothing(store, with_gpu):
    def scenario(gpu):
        gpu.capturing = "non-blocking"
        with one_warning("cuCtxRecordEvent"):
            pinned(store, 1)
            assert eventually(lambda: gpu.faults, PATIENCE)
            with captures.lock:
                gpu.capturing = None
        await_nothing_pinned(store, gpu)
        return gpu.pages_at(pinned(store, 2).ctypes.data)

    assert with_gpu(scenario) is None


def test_slow_steps_stop_registering_their_block_again(store, with_gpu, monkeypatch):
    clock = types.SimpleNamespace(now=0.0, reads=0)

    def monotonic():
        clock.reads += 1
        return clock.now

    def sleep(seconds):
        with captures.lock:
            clock.now, reads = clock.now + seconds, clock.reads
        assert eventually(lambda: clock.reads > reads, PATIENCE)
        with captures.lock:
            pass

    def scenario(gpu):
        for value in range(6):
            send(gpu, pinned(store, value))
            await_no_objects(store)
            sleep(12)
        assert gpu.calls["cuMemHostRegister_v2"] == 2
        sleep(20)
        return gpu.registered, gpu.synchronize()

    monkeypatch.setattr(pinner, "time", types.SimpleNamespace(monotonic=monotonic))
    assert with_gpu(scenario) == ({}, set())


def test_patience_is_bounded_and_ends_with_the_demand():
    patience = Patience()
    patience.note_expiry(0)
    patience.note_registration(25)
    patience.note_use(25)
    assert not patience.has_run_out(25, 54) and patience.has_run_out(25, 56)
    patience.note_expiry(25)
    patience.note_registration(500)
    patience.note_use(500)
    assert patience.has_run_out(500, 503)


def test_a_pinned_view_outlives_the_keeper(store, with_gpu):
    def scenario(gpu):
        view = pinned(store, 1)
        kill_keeper(store)
        send(gpu, view)
        del view
        assert eventually(lambda: not gpu.registered, PATIENCE)
        return gpu.synchronize()

    assert with_gpu(scenario) == set()


@pytest.mark.parametrize("has_driver", [False, True])
def test_a_program_that_has_not_begun_to_use_a_gpu_gets_ordinary_views(store, fork, has_driver):
    def scenario():
        if has_driver:
            stand_in.Gpu().active.clear()
        with warnings.catch_warnings(record=True) as caught:
            assert pinned(store, 1)[0] == 1
        return caught, store.stats()["pinned_bytes"], threading.active_count()

    assert fork(scenario).finish() == ([], 0, 1)


@in_a_box
def test_pinned_bytes_show_in_stats_top_and_the_metrics(tmp_path, fork):
    path = tmp_path / "store.sock"

    def pin_one():
        stand_in.Gpu()
        view = pinned(ebbtide.connect(path), 1)
        yield view.nbytes

    with started([EBBTIDE, "serve", "--socket", path, "--http", "0"]) as server:
        url = dashboard_of(server)
        assert "serving at" in server.stderr.readline()
        fork(pin_one).step()
        assert re.search(r"pinned +16(\.0)? MiB", run([EBBTIDE, "stats", "--socket", path]).stdout)
        top = run([EBBTIDE, "top"], env={"EBBTIDE_SOCKET": str(path)}).stdout
        assert "PINNED" in top and re.search(rf" 16(\.0)? MiB +{re.escape(str(path))}", top)
        sample = rf"ebbtide_store_pinned_bytes{{.*}} {BYTES + stand_in.PAGE}\n"
        assert eventually(lambda: re.search(sample, fetch(url + "metrics")), PATIENCE)
