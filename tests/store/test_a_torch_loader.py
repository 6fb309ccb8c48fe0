"""One real loader from end to end, in a container's 64 MiB /dev/shm. tests/loaders has the rest."""

import sys

from support import EBBTIDE, boxed, need_modules, run, script


def test_four_workers_two_epochs_and_a_shared_model(tmp_path):
    need_modules("torch")
    program = script(
        tmp_path,
        """
        import os

        import torch
        from torch.utils.data import DataLoader

        torch.set_num_threads(1)
        samples = torch.arange(96.0).reshape(-1, 1).expand(-1, 1 << 20)
        loader, serial = DataLoader(samples, 8, num_workers=4), DataLoader(samples, 8)
        for epoch in range(2):
            print(sum(torch.equal(a, b) for a, b in zip(loader, serial, strict=True)))

        vars(os).pop("memfd_create", None)  # As in conda's Python.
        weights = torch.zeros(32 << 20).share_memory_()
        child = torch.multiprocessing.get_context("fork").Process(target=weights.add_, args=(1,))
        child.start()
        child.join()
        print(weights.min().item())
        """,
    )
    result = run([*boxed("64m"), EBBTIDE, "run", "--", sys.executable, program])
    assert result.stdout.split() == ["12", "12", "1.0"]
