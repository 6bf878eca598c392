"""An ordinary timm script: RandAugment, mixup and random erasing, and a validation pass."""

import sys

import timm
import torch
from timm.data import FastCollateMixup, create_dataset, create_loader
from timm.loss import SoftTargetCrossEntropy
from timm.optim import create_optimizer_v2

if __name__ == "__main__":
    timm.utils.random_seed(0)
    model = timm.create_model("test_resnet", num_classes=2)
    optimizer = create_optimizer_v2(model, "sgd", lr=0.05)
    common = {"input_size": 64, "batch_size": 4, "num_workers": 2, "device": torch.device("cpu")}
    training = create_loader(
        create_dataset("", sys.argv[1]),
        is_training=True,
        auto_augment="rand-m9-mstd0.5",
        re_prob=0.5,
        collate_fn=FastCollateMixup(mixup_alpha=0.8, cutmix_alpha=1.0, num_classes=2),
        pin_memory=True,
        **common,
    )
    validation = create_loader(create_dataset("", sys.argv[1]), **common)
    for _ in range(2):
        model.train()
        for images, targets in training:
            loss = SoftTargetCrossEntropy()(model(images), targets)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            print("loss", loss.item())
        model.eval()
        with torch.no_grad():
            total = sum(torch.nn.functional.cross_entropy(model(x), y) for x, y in validation)
        print("loss", total.item())
