"""torch's DataLoader with Hugging Face's padding collator; prints a checksum and batches/s."""

import torch
import transformers
from tokenizers import Tokenizer, models
from torch.utils.data import DataLoader

import common

BATCH_SIZE, BATCHES = 32, 400


class Sentences:
    def __len__(self):
        return BATCH_SIZE * BATCHES

    def __getitem__(self, i):
        return {"input_ids": list(range(1 + i % 1000, 33 + i % 1000 + i * 37 % 200))}


def main():
    torch.set_num_threads(1)
    vocabulary = Tokenizer(models.WordLevel({"[PAD]": 0}, "[PAD]"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=vocabulary, pad_token="[PAD]")
    collator = transformers.DataCollatorWithPadding(tokenizer)
    loader = DataLoader(Sentences(), BATCH_SIZE, num_workers=2, collate_fn=collator)
    common.measure("padding collator", map(dict, loader), BATCHES)


if __name__ == "__main__":
    main()
