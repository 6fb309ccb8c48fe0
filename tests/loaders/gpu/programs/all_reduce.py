"""One rank of NCCL's, for `torchrun`."""

import os
import torch
import torch.distributed as distributed

torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
distributed.init_process_group("nccl")
ones = torch.ones(1 << 26, device="cuda")
# Each group has buffers of its own in /dev/shm.
for _ in range(8):
    distributed.all_reduce(total := ones.clone(), group=distributed.new_group())
    assert bool((total == distributed.get_world_size()).all())
distributed.destroy_process_group()
