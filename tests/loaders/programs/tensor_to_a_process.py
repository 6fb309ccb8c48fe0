"""A spawned child writes to a stored tensor. Both print what they see."""

import ebbtide
import multiprocessing
import support
import torch


def work(tensor):
    print(support.is_in_store(tensor.data_ptr()), tensor.add_(1).sum().item(), flush=True)


if __name__ == "__main__":
    tensor = ebbtide.get(ebbtide.put(torch.zeros(1 << 20)))[24:]
    worker = multiprocessing.get_context("spawn").Process(target=work, args=(tensor,))
    worker.start()
    worker.join()
    print(tensor.sum().item())
