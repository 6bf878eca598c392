"""What the soak's samples decode and compute in the modes that have a cache."""

import functools
import io

import numpy as np
import torch
from PIL import Image

import pinlane

PHOTOS = 101
TOKENS = 2500


@pinlane.cached
def tokens(index: int) -> np.ndarray:
    return np.arange(index, index + TOKENS, dtype=np.int32)


def _corner(image: Image.Image) -> torch.Tensor:
    return torch.from_numpy(np.array(image.crop((0, 0, 32, 32))))


class Photos:
    """JPEGs of many sizes. Each sample edits what the cache gave it, which no other may see."""

    def __init__(self, with_torchvision: bool) -> None:
        self.transform = _corner
        if with_torchvision:
            from torchvision import transforms

            steps = [transforms.Resize(40), transforms.CenterCrop(32), transforms.ToTensor()]
            self.transform = transforms.Compose([*steps, transforms.Normalize(0.5, 0.25)])
        self.files = []
        for number in range(PHOTOS):
            shape = (60 + 2 * number, 260 - number // 2, 3)
            pixels = np.random.default_rng(number).integers(256, size=shape, dtype=np.uint8)
            Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG")
            self.files.append(file.getvalue())
        self._expected = np.stack([self[number]["image"].numpy() for number in range(PHOTOS)])

    def __getitem__(self, index: int) -> dict:
        image = Image.open(io.BytesIO(self.files[index % PHOTOS])).convert("RGB")
        image.paste(image.crop((0, 0, 60, 60)).rotate(90))
        numbers = tokens(index)
        numbers += 1
        return {"image": self.transform(image), "tokens": numbers}

    def match(self, batch: dict) -> bool:
        """Whether the batch holds what these samples are outside any loader."""
        indices = batch["index"].numpy()
        numbers = indices[:, None] + 1 + np.arange(TOKENS)
        same_images = np.array_equal(batch["image"].numpy(), self._expected[indices % PHOTOS])
        return same_images and np.array_equal(batch["tokens"].numpy(), numbers)


photos = functools.cache(Photos)
