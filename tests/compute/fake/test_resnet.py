"""A real pretrained ResNet-18, from the Hugging Face hub."""

import pytest
import torch
from torch import nn

from pinlane.compute.fake import export_for, fake_device, verify_on_cpu
from pinlane.errors import PinlaneError

pytestmark = pytest.mark.full


def conv(inputs, outputs, size, stride=1):
    return nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)


class Residual(nn.Module):
    def __init__(self, inputs, width):
        super().__init__()
        stride = width // inputs
        self.conv1, self.bn1 = conv(inputs, width, 3, stride), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = conv(width, width, 3), nn.BatchNorm2d(width)
        projection = (conv(inputs, width, 1, stride), nn.BatchNorm2d(width))
        self.downsample = nn.Sequential(*projection) if stride > 1 else nn.Identity()

    def forward(self, x):
        y = self.bn1(self.conv1(x)).relu_()
        return (self.bn2(self.conv2(y)) + self.downsample(x)).relu_()


@pytest.fixture(scope="module")
def resnet():
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    net = nn.Sequential()  # with the names that the checkpoint uses
    net.conv1, net.bn1, net.relu = conv(3, 64, 7, 2), nn.BatchNorm2d(64), nn.ReLU()
    net.maxpool = nn.MaxPool2d(3, 2, 1)
    for number, (inputs, width) in enumerate([(64, 64), (64, 128), (128, 256), (256, 512)], 1):
        stage = nn.Sequential(Residual(inputs, width), Residual(width, width))
        net.add_module(f"layer{number}", stage)
    net.pool, net.flatten, net.fc = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000)
    net.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    return net.eval()


@pytest.mark.parametrize("device", ["cuda", "xpu", "mps"])
def test_it_round_trips_through_a_file(resnet, device, tmp_path):
    args, path = (torch.randn(2, 3, 224, 224),), tmp_path / "resnet.pt2"
    torch.export.save(export_for(resnet, args, device), path)
    assert path.stat().st_size > 4 * sum(p.numel() for p in resnet.parameters())
    program = torch.export.load(path)
    assert program.graph.output_node().args[0][0].meta["val"].device.type == device
    verify_on_cpu(program, resnet, args)
    program.state_dict["layer3.0.bn1.running_var"].mul_(1.01)
    with pytest.raises(PinlaneError, match="differ in output"):
        verify_on_cpu(program, resnet, args)


def test_it_exports_in_a_fake_device_block(resnet):
    with fake_device("cuda") as device, torch.no_grad():
        x = torch.empty(8, 3, 224, 224).pin_memory().to("cuda", non_blocking=True)
        program = torch.export.export(resnet.to("cuda"), (x,))
    logits = program.graph.output_node().args[0][0].meta["val"]
    assert (logits.shape, logits.device) == ((8, 1000), device)
    assert resnet.fc.weight.abs().sum() > 0
