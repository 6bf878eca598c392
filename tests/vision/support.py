"""Pipelines, images and comparisons for the tests of fused transforms."""

import random

import numpy as np
import torch

NORMALIZE = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def recipes(size):
    """New copies of the usual pipelines, by name."""
    from timm.data import create_transform
    from torchvision import transforms as v1
    from torchvision.transforms import v2
    from torchvision.transforms._presets import ImageClassification

    mean, std = map(list, NORMALIZE)
    tail = [v1.ToTensor(), v1.Normalize(mean, std)]
    newer = [v2.RandomResizedCrop(size), v2.RandomHorizontalFlip(), v2.ToImage()]
    newer += [v2.ToDtype(torch.float32, scale=True), v2.Normalize(mean, std)]
    timm = {"is_training": True, "auto_augment": "rand-m9-mstd0.5", "interpolation": "random"}
    return {
        "v1": v1.Compose([v1.RandomResizedCrop(size), v1.RandomHorizontalFlip(), *tail]),
        "validation": v1.Compose([v1.Resize(size + 8), v1.CenterCrop(size), *tail]),
        "v2": v2.Compose(newer),
        "v2 pure": v2.Compose([*newer, v2.ToPureTensor()]),
        "timm": create_transform(size, re_prob=0.5, **timm),
        "timm prefetcher": create_transform(size, use_prefetcher=True, **timm),
        "timm validation": create_transform(size, interpolation="bicubic"),
        "timm border": create_transform(size, crop_mode="border"),
        "timm keep ratio": create_transform(size, is_training=True, train_crop_mode="rkrr"),
        "preset": ImageClassification(crop_size=size, resize_size=size + 8),
        "vertical flip": v1.RandomVerticalFlip(),
    }


def noise(width, height, mode="RGB", seed=0):
    """An image of random pixels, with many at 0 and 255 so that a bicubic filter overshoots."""
    from PIL import Image

    values = np.random.default_rng(seed).integers(-100, 356, size=(height, width, 3))
    image = Image.fromarray(values.clip(0, 255).astype(np.uint8))
    return image.convert("L").convert(mode) if mode == "I;16" else image.convert(mode)


def seed_all(seed):
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


def assert_same(ours, theirs):
    """The same types, bits and strides, all the way down."""
    assert type(ours) is type(theirs)
    if isinstance(ours, dict):
        assert_same(list(ours.items()), list(theirs.items()))
    elif isinstance(ours, list | tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    elif isinstance(ours, torch.Tensor | np.ndarray):
        assert _described(ours) == _described(theirs)
    elif hasattr(ours, "getbands"):
        assert (ours.mode, ours.size, ours.info) == (theirs.mode, theirs.size, theirs.info)
        assert ours.tobytes() == theirs.tobytes()
    else:
        assert ours == theirs


def _described(array):
    tensor = torch.as_tensor(array).as_subclass(torch.Tensor).detach()
    strides = [step for step, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]
    flat = tensor.clone(memory_format=torch.contiguous_format).view(-1)
    return tensor.dtype, tensor.shape, strides, hash(flat.view(torch.uint8).numpy().tobytes())


def outcome(transform, image, seed=0):
    """The result or the error of one call, and the next number of each generator."""
    seed_all(seed)
    try:
        result = transform(image)
    except Exception as error:
        result = f"{type(error).__name__}: {error}"
    return result, torch.rand(1).item(), random.random(), np.random.random()
