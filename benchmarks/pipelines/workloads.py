"""Pipelines as their libraries' own examples write them.

Each imports its library itself, so that a peer's new processes import no more than they use.
"""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, default_collate

from benchmarks.pipelines import files
from benchmarks.workloads import Workload

SIDE = 224
MEAN = (0.485, 0.456, 0.406)
STD = (0.229, 0.224, 0.225)
VOCABULARY = 30_522  # BERT's
LIBRARIES = {
    "imagefolder": ["torchvision"],
    "cutmix": ["torchvision.transforms.v2"],
    "randaugment": ["timm.data"],
    "masked_lm": ["transformers.data.data_collator", "transformers.tokenization_utils_tokenizers"],
    "hdf5": ["h5py"],
    "webdataset": ["torchvision", "webdataset"],
}


@dataclasses.dataclass(frozen=True)
class Pipeline(Workload):
    """A workload whose dataset is finite and read in a shuffled order, or is iterable."""

    @property
    def iterable(self) -> bool:
        return isinstance(self.dataset, IterableDataset)

    def index(self, number: int) -> int:
        return number * 1_000_003 % len(self.dataset)  # a prime, so every sample has its turn


def _classic_transform() -> Any:
    from torchvision import transforms

    return transforms.Compose(
        [
            transforms.RandomResizedCrop(SIDE),
            transforms.RandomHorizontalFlip(),
            transforms.ToTensor(),
            transforms.Normalize(MEAN, STD),
        ]
    )


def _image_folder(root: Path, transform: Any) -> Dataset:
    from torchvision.datasets import ImageFolder

    return ImageFolder(root / "images", transform)


def imagefolder(root: Path) -> Pipeline:
    """torchvision's ImageNet recipe."""
    return Pipeline(_image_folder(root, _classic_transform()), 64)


def cutmix(root: Path) -> Pipeline:
    """torchvision's v2 transforms, with CutMix in the collate_fn."""
    from torchvision.transforms import v2

    transform = v2.Compose(
        [
            v2.PILToTensor(),
            v2.RandomResizedCrop(SIDE, antialias=True),
            v2.RandomHorizontalFlip(),
            v2.ToDtype(torch.float32, scale=True),
            v2.Normalize(MEAN, STD),
        ]
    )
    mix = v2.CutMix(num_classes=files.CLASSES)
    return Pipeline(_image_folder(root, transform), 64, lambda batch: mix(*default_collate(batch)))


def randaugment(root: Path) -> Pipeline:
    """timm's training transform and `fast_collate`, which leave the images as uint8."""
    from timm.data import create_transform
    from timm.data.loader import fast_collate

    transform = create_transform(
        SIDE, is_training=True, auto_augment="rand-m9-mstd0.5-inc1", use_prefetcher=True
    )
    return Pipeline(_image_folder(root, transform), 64, fast_collate)


def masked_lm(root: Path) -> Pipeline:
    """Tokenized texts of 128 to 512 tokens, which Transformers' collator pads and masks."""
    from tokenizers import Tokenizer
    from tokenizers.models import WordLevel
    from transformers import DataCollatorForLanguageModeling, PreTrainedTokenizerFast

    special = {"pad_token": "[PAD]", "unk_token": "[UNK]", "mask_token": "[MASK]"}
    words = [*special.values(), *map(str, range(len(special), VOCABULARY))]
    model = WordLevel({word: number for number, word in enumerate(words)}, "[UNK]")
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(model), **special)
    rng = np.random.default_rng(0)
    texts = [
        {
            "input_ids": rng.integers(len(special), VOCABULARY, length).tolist(),
            "attention_mask": [1] * length,
            "special_tokens_mask": [1, *[0] * (length - 2), 1],
        }
        for length in rng.integers(128, 513, 1024).tolist()
    ]
    return Pipeline(texts, 32, DataCollatorForLanguageModeling(tokenizer))


class Hdf5Rows(Dataset):
    """Opens its file at the first read, because an open file cannot be forked."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.rows = None

    def __len__(self) -> int:
        return files.ROWS

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        if self.rows is None:
            import h5py

            self.rows = h5py.File(self.path)["rows"]
        return self.rows[index], index


def hdf5(root: Path) -> Pipeline:
    """Rows of 64 KiB, read with h5py."""
    return Pipeline(Hdf5Rows(root / "rows.h5"), 64)


def webdataset(root: Path) -> Pipeline:
    """The JPEGs and the transform of `imagefolder`, streamed from tar shards."""
    from webdataset import WebDataset

    shards = [str(path) for path in sorted(root.glob("shard*.tar"))]
    dataset = (
        WebDataset(shards, shardshuffle=False)
        .shuffle(100, seed=0)
        .decode("pil")
        .to_tuple("jpg", "cls")
        .map_tuple(_classic_transform(), int)
        .repeat()
    )
    return Pipeline(dataset, 64)


PIPELINES = {
    make.__name__: make for make in (imagefolder, cutmix, randaugment, masked_lm, hdf5, webdataset)
}
TITLES = {
    "imagefolder": "torchvision's ImageFolder",
    "cutmix": "v2 transforms with CutMix",
    "randaugment": "timm's RandAugment",
    "masked_lm": "Hugging Face's masked-LM collator",
    "hdf5": "h5py, rows of 64 KiB",
    "webdataset": "WebDataset",
}
