"""multiprocessing's shared memory, values, locks, queues and pools, by each start method."""

import multiprocessing
import os
from multiprocessing.shared_memory import SharedMemory


def add(name, lock, total, answers):
    memory = SharedMemory(name)
    for _ in range(100):
        with lock:
            memory.buf[-1] += 1
            total.value += 1
    answers.put("done")


if __name__ == "__main__":
    assert not os.access("/dev/shm", os.W_OK)
    for method in ["fork", "spawn"]:
        context = multiprocessing.get_context(method)
        memory = SharedMemory(create=True, size=100 << 20)
        shared = (
            memory.name,
            context.Lock(),
            total := context.Value("i"),
            queue := context.Queue(),
        )
        for worker in (workers := [context.Process(target=add, args=shared) for _ in range(2)]):
            worker.start()
        assert [queue.get(timeout=60) for _ in workers] == ["done"] * 2
        assert memory.buf[-1] == total.value == 200
        memory.unlink()
        with context.Pool(1) as pool:
            assert pool.map(abs, [-1, -2]) == [1, 2]
    print("right")
