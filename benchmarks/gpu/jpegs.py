"""JPEGs of ImageNet's usual size, made on the spot, since the GPU's machine may have no data."""

import functools
import io

import numpy as np
import torch
from PIL import Image
from torchvision import transforms


@functools.cache
def _jpeg(number: int) -> bytes:
    """Noise, enlarged so that the file is about as large as a photograph's."""
    colours = np.random.default_rng(number).integers(256, size=(94, 125, 3), dtype=np.uint8)
    file = io.BytesIO()
    image = Image.fromarray(colours).resize((500, 375), Image.Resampling.BICUBIC)
    image.save(file, "JPEG", quality=90)
    return file.getvalue()


class Jpegs(torch.utils.data.Dataset):
    """torchvision's ImageNet recipe on `count` files. A label is its batch's number."""

    def __init__(self, count: int, side: int, batch_size: int, classes: int) -> None:
        self.files = [_jpeg(number) for number in range(count)]
        self.batch_size = batch_size
        self.classes = classes
        self.transform = transforms.Compose(
            [
                transforms.RandomResizedCrop(side),
                transforms.RandomHorizontalFlip(),
                transforms.ToTensor(),
                transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
            ]
        )

    def __len__(self) -> int:
        return 10**9

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        image = Image.open(io.BytesIO(self.files[index % len(self.files)])).convert("RGB")
        return self.transform(image), index // self.batch_size % self.classes
