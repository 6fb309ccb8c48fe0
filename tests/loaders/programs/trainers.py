"""Short training runs on the stacks that people use. Each prints a digest of its weights."""

import os
import sys
import tempfile
import zlib

import torch
from observe import is_in_store
from torch.utils.data import DataLoader, TensorDataset

saw_store = []


def note(tensor):
    saw_store.append(is_in_store(tensor.data_ptr()))


def report(model, extra=""):
    weights = b"".join(p.detach().numpy().tobytes() for p in model.parameters())
    rank = os.environ.get("LOCAL_RANK", "0")
    os.write(1, f"\nweights {rank} {zlib.crc32(weights)} {extra} {any(saw_store)}\n".encode())


def images():
    generator = torch.Generator().manual_seed(0)
    return TensorDataset(torch.randn(64, 4096, generator=generator), torch.arange(64) % 4)


def loss(model, batch):
    note(batch[0])
    return torch.nn.functional.cross_entropy(model(batch[0]), batch[1])


def distributed():
    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4096, 4))
    sampler = torch.utils.data.DistributedSampler(images())
    optimiser = torch.optim.SGD(model.parameters(), lr=0.01)
    for batch in DataLoader(images(), 8, sampler=sampler, num_workers=1):
        loss(model, batch).backward()
        optimiser.step()
    report(model)
    torch.distributed.destroy_process_group()


def stateful():
    from torchdata.stateful_dataloader import StatefulDataLoader

    def make():
        return StatefulDataLoader(images(), 8, shuffle=True, num_workers=2)

    model, loader = torch.nn.Linear(4096, 4), make()
    optimiser = torch.optim.SGD(model.parameters(), lr=0.01)
    batches = iter(loader)
    first = [next(batches) for _ in range(3)]
    resumed = make()
    resumed.load_state_dict(loader.state_dict())
    for batch in [*first, *resumed]:
        loss(model, batch).backward()
        optimiser.step()
    report(model)


def lightning():
    import lightning

    loader_class = DataLoader
    if os.environ.get("LOADER_CLASS"):
        from ebbtide.torch import DataLoader as loader_class

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4096, 4)

        def training_step(self, batch):
            return loss(self.layer, batch)

        def validation_step(self, batch):
            return loss(self.layer, batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)

    module = Module()
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, val_check_interval=2, **quiet
    )
    trainer.fit(
        module, *(loader_class(images(), 8, shuffle=s, num_workers=1) for s in (True, False))
    )
    report(module)
    # Rank 0 is the program, and its end would take with it a rank that has yet to report.
    trainer.strategy.barrier()


def hugging_face():
    import datasets
    import transformers
    from tokenizers import Tokenizer, models

    rows = [[1 + (i * j) % 7 for j in range(1024 + i)] for i in range(32)]
    table = datasets.Dataset.from_dict({"input_ids": rows, "labels": [i % 2 for i in range(32)]})
    stream = table.to_iterable_dataset(num_shards=4).shuffle(seed=3, buffer_size=8)
    vocabulary = Tokenizer(models.WordLevel({"[PAD]": 0}, "[PAD]"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=vocabulary, pad_token="[PAD]")
    collator = transformers.DataCollatorWithPadding(tokenizer)

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.bag = torch.nn.EmbeddingBag(8, 2)

        def forward(self, input_ids, attention_mask, labels):
            note(input_ids)
            return {"loss": torch.nn.functional.cross_entropy(self.bag(input_ids), labels)}

    # Persistent workers learn of the epoch through a tensor in shared memory.
    loader = DataLoader(stream, 8, num_workers=2, collate_fn=collator, persistent_workers=True)
    orders = []
    for epoch in range(2):
        stream.set_epoch(epoch)
        orders.append([n for batch in loader for n in batch["attention_mask"].sum(1).tolist()])
    assert orders[0] != orders[1]

    model = Model()
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            max_steps=8,
            learning_rate=0.1,
            dataloader_num_workers=2,
            use_cpu=True,
            accelerator_config={"dispatch_batches": False},
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        transformers.Trainer(model, arguments, collator, stream).train()
    report(model, zlib.crc32(repr(orders).encode()))


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    globals()[sys.argv[1]]()
