"""`pinlane.vision.fuse` against the pipelines themselves. It also runs on older Pillows."""

import io
import pickle
import warnings

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from pinlane.vision import fuse, report
from tests.vision.support import NORMALIZE, assert_same, noise, outcome, recipes

pytestmark = pytest.mark.vision

REPEATABLE = settings(
    max_examples=300,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
MODES = ["1", "P", "LA", "RGBA", "RGBX", "CMYK", "YCbCr", "HSV", "I", "F", "I;16"]
SIDE = st.integers(1, 4) | st.integers(5, 70)
SHAPE = st.one_of(
    st.tuples(SIDE, SIDE),
    st.tuples(st.integers(60, 300), st.integers(60, 300)),
    st.tuples(st.integers(1, 9), st.integers(300, 5000)),
    st.tuples(st.integers(300, 5000), st.integers(1, 9)),
)


@pytest.fixture
def v1():
    from torchvision import transforms

    return transforms


@pytest.fixture
def v2():
    from torchvision.transforms import v2

    return v2


def check(transform, image, seed=0):
    """Compare one call, errors and generators included. Returns the report."""
    fused = fuse(transform)
    assert_same(outcome(fused, image, seed), outcome(transform, image, seed))
    assert not report.why_off()
    return fused.report


@st.composite
def pipelines(draw):
    from timm.data import transforms as timm
    from torchvision import transforms as v1
    from torchvision.transforms import v2

    library = draw(st.sampled_from([v1, v2]))
    size = st.tuples(SIDE, SIDE)
    modes = v1.InterpolationMode
    resample = st.sampled_from([modes.BILINEAR, modes.BICUBIC] * 3 + [modes.NEAREST, modes.LANCZOS])
    geometry = st.one_of(
        st.builds(library.Resize, size, resample),
        st.builds(library.Resize, SIDE, resample, max_size=st.just(90)),
        st.builds(library.RandomResizedCrop, size, interpolation=resample),
        st.builds(timm.RandomResizedCropAndInterpolation, size, interpolation=st.just("random")),
        st.builds(library.CenterCrop, size),
        st.builds(
            library.RandomCrop,
            size,
            st.sampled_from([None, None, 2]),
            st.booleans(),
            padding_mode=st.sampled_from(["constant", "edge"]),
        ),
        st.builds(library.RandomHorizontalFlip, st.sampled_from([0.5, 1.0])),
        st.builds(library.RandomVerticalFlip, st.sampled_from([0.5, 1.0])),
        st.builds(library.RandomInvert),
    )
    dtype = draw(st.sampled_from([torch.float32, torch.float16, torch.bfloat16, torch.float64]))
    normalize = library.Normalize(*draw(st.sampled_from([NORMALIZE, ([0.5], [0.3])])))
    tails = [
        [],
        [v1.ToTensor()],
        [v1.ToTensor(), normalize],
        [library.PILToTensor()],
        [library.PILToTensor(), library.ConvertImageDtype(dtype), normalize],
        [v2.ToImage(), v2.ToDtype(dtype, scale=True), normalize],
        [v2.ToImage(), v2.RandomHorizontalFlip(), v2.ToDtype(dtype), v2.ToPureTensor()],
        [timm.ToNumpy()],
        [timm.ToTensor(dtype), normalize, v1.RandomErasing()],
    ]
    return library.Compose(
        [*draw(st.lists(geometry, min_size=1, max_size=4)), *draw(st.sampled_from(tails))]
    )


@REPEATABLE
@given(pipelines(), SHAPE, st.sampled_from(["RGB"] * 20 + ["L"] * 8 + MODES), st.integers(0, 99))
def test_any_pipeline_gives_its_own_bits_and_draws(pipeline, shape, mode, seed):
    check(pipeline, noise(*shape, mode, seed), seed)


@REPEATABLE
@given(SHAPE, st.sampled_from(["RGB", "L"]), st.data())
def test_the_kernel_gives_pillows_bits(shape, mode, data):
    from pinlane.vision import proof
    from pinlane.vision.deferred import DeferredImage

    image = DeferredImage(noise(*shape, mode), proof.prove(), DeferredImage.by_pillow)
    for call in data.draw(st.permutations(["crop", "crop", "resize", "flip", "flip"])):
        if call == "flip":
            image = image.transpose(data.draw(st.integers(0, 1)))
        elif call == "resize":
            size = [data.draw(SIDE | st.just(side) | st.integers(1, 400)) for side in image.size]
            image = image.resize(tuple(size), data.draw(st.integers(2, 3)))
        else:
            left, top = (data.draw(st.integers(0, (side - 1) // 2)) for side in image.size)
            right, bottom = (side - data.draw(st.integers(0, side // 3)) for side in image.size)
            image = image.crop((left, top, right, bottom))
    assert_same(image.by_kernel(), image.by_pillow())


@pytest.mark.parametrize("mode", ["RGB", "L", *MODES])
def test_the_usual_recipes_in_every_mode(mode):
    for name, pipeline in recipes(48).items():
        for seed, shape in enumerate([(100, 75), (1, 1), (48, 48), (30, 700)]):
            image = noise(*shape, mode)
            image.info["dpi"] = (72, 72)
            said = check(pipeline, image, seed)
        if name in ("v1", "validation"):
            assert ("Fused: " in said, f"mode is {mode}" in said) == (
                mode in ("RGB", "L"),
                mode not in ("RGB", "L"),
            )


def test_the_report_calls_a_tensor_a_tensor(v2):
    said = check(v2.Compose([v2.ToImage(), v2.CenterCrop(8)]), noise(20, 10), 0)
    assert "CenterCrop ran as written, because its input is a tensor," in said


def test_pixels_of_another_mode_than_their_image_are_left_to_pillow(v1):
    """The kernel would write four bytes for each pixel into a result that has one."""
    image = noise(50, 40, "L")
    image.im = noise(50, 40).im
    assert "Fused" not in check(v1.Resize((20, 30)), image, 0)


def test_images_in_any_kind_of_memory(v1):
    from PIL import Image

    pixels = np.asarray(noise(50, 40, "RGBX")).copy()
    core = Image.core.map_buffer(pixels, (48, 40), "raw", 0, ("RGB", 200, -1))
    upside_down_with_gaps = Image.Image()._new(core)
    in_two_blocks = noise(64, 64).resize((2100, 2100), 0)
    read_only = Image.fromarray(pixels[..., 0].copy())
    for image in (upside_down_with_gaps, in_two_blocks, read_only):
        assert (
            check(v1.Compose([v1.Resize(20), v1.ToTensor()]), image) == "Fused: Resize, ToTensor."
        )


def test_a_file_is_decoded_where_it_would_be():
    from PIL import Image

    file = io.BytesIO()
    noise(90, 70).save(file, "JPEG")
    for pipeline in recipes(32).values():
        for data in (file.getvalue(), file.getvalue()[:2000]):
            with Image.open(io.BytesIO(data)) as first, Image.open(io.BytesIO(data)) as second:
                assert_same(outcome(fuse(pipeline), first, 3), outcome(pipeline, second, 3))


def test_the_tail_of_tensors_and_arrays(v1, v2):
    from torchvision import tv_tensors

    array = np.array(noise(40, 30))
    tensor = torch.from_numpy(array).permute(2, 0, 1)
    tail = [v2.ToDtype(torch.float32, scale=True), v2.Normalize(*NORMALIZE)]
    for image in (tensor, tensor.contiguous(), tensor[:, 3:, ::2], tv_tensors.Image(tensor)):
        assert check(v2.Compose(tail), image) == "Fused: ToDtype, Normalize."
        said = check(v2.Compose([v2.ToImage(), v2.RandomResizedCrop(16), *tail]), image)
        assert said.startswith("Fused: ToDtype, Normalize.")
    of_arrays = v1.Compose([v1.ToTensor(), v1.Normalize(*NORMALIZE)])
    assert check(of_arrays, array) == "Fused: ToTensor, Normalize."
    assert "Fused" in check(v2.Compose([v2.ToImage(), *tail]), array[2:, ::3])
    for other in (array[::-1], array[..., 0], array / 2, "text", tensor):
        assert "Fused" not in check(of_arrays, other)
    for other in (tensor[None], tensor.float(), tensor[:, :0], tv_tensors.Mask(tensor)):
        assert "Fused" not in check(v2.Compose(tail), other)


def test_a_step_that_changes_nothing_returns_its_input(v1, v2):
    image = noise(8, 8)
    assert fuse(v1.Compose([v1.Resize(8), v1.RandomHorizontalFlip(0)]))(image) is image
    tensor = v1.PILToTensor()(image)
    assert fuse(v2.ToImage())(tensor).data_ptr() == tensor.data_ptr()


def test_edited_settings_are_obeyed(v1):
    mean = torch.tensor(NORMALIZE[0])
    normalize = v1.Normalize(mean, [0.2, 0.3, 0.4])
    pipeline = v1.Compose([v1.ToTensor(), normalize])
    image = noise(256, 2)
    for edit in (int, lambda: mean.add_(1), normalize.std.reverse):
        edit()
        assert check(pipeline, image) == "Fused: ToTensor, Normalize."
    torch.set_default_dtype(torch.float16)
    try:
        assert check(pipeline, image) == "Fused: ToTensor, Normalize."
    finally:
        torch.set_default_dtype(torch.float32)
    for normalize.mean in (torch.rand(3, 2, 256), torch.rand(2, 1), mean.requires_grad_()):
        assert "not one number for each channel" in check(pipeline, image)


def test_subclasses_and_hooks_run_as_written(v1):
    from PIL import Image

    seen = []

    class Mine(v1.Resize):
        def forward(self, image):
            seen.append(type(image))
            return super().forward(image)

    hooked = v1.Normalize(*NORMALIZE)
    hooked.register_forward_hook(lambda step, inputs, result: result.flip(1))
    replaced = v1.CenterCrop(4)
    replaced.forward = lambda image: seen.append(type(image)) or image
    pipeline = v1.Compose([v1.CenterCrop(20), Mine(9), replaced, v1.ToTensor(), hooked])
    assert check(pipeline, noise(30, 30)) == (
        "Fused: CenterCrop, ToTensor. Mine ran as written, because it is a subclass of Resize. "
        "CenterCrop, Normalize ran as written, because it has a hook, or a method was replaced."
    )
    assert set(seen) == {Image.Image}
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert "hook" in check(v1.Resize(4), noise(9, 9))


def test_a_tail_that_was_patched_to_mix_values_is_not_made_a_table(v1, monkeypatch):
    monkeypatch.setattr(v1.Normalize, "forward", lambda step, tensor: tensor.flip(0))
    pipeline = v1.Compose([v1.ToTensor(), v1.Normalize([0.125], [0.75])])
    assert "depends on other values" in check(pipeline, noise(9, 9))


def test_the_preset_of_pretrained_weights(v1):
    from torchvision.models import EfficientNet_B0_Weights, ResNet50_Weights

    image = noise(300, 280)
    for weights in (ResNet50_Weights.DEFAULT, EfficientNet_B0_Weights.DEFAULT):
        preset = weights.transforms()
        assert "as written" not in check(preset, image)
        preset.crop_size[0] = 100
        preset.mean[0] = 0.0
        assert "as written" not in check(preset, image)
        assert "Normalize." in check(preset, v1.PILToTensor()(image))


def test_warnings_are_still_given(v1, monkeypatch):
    with pytest.warns(UserWarning, match="Anti-alias"):
        fuse(v1.Resize(4, antialias=False))(noise(9, 9))
    monkeypatch.setattr("PIL.Image.MAX_IMAGE_PIXELS", 10)
    with warnings.catch_warnings(action="error"):
        assert "very large" in check(
            v1.Compose([v1.RandomVerticalFlip(1), v1.CenterCrop(8)]), noise(9, 9)
        )


def test_several_inputs_run_as_written(v2):
    pipeline = recipes(16)["v2"]
    fused = fuse(pipeline)
    image = noise(30, 30)
    assert_same(*(outcome(lambda x, f=f: f(x, 7), image) for f in (fused, pipeline)))
    assert "one positional input" in fused.report
    assert "dict" in check(pipeline, {"image": image, "label": 7})


def test_it_can_be_pickled_and_nested(v1):
    pipeline = recipes(16)["v1"]
    copy = pickle.loads(pickle.dumps(fuse(v1.Compose([v1.Compose([pipeline])]))))
    assert_same(outcome(copy, noise(30, 30)), outcome(pipeline, noise(30, 30)))
    assert copy.report == "Fused: RandomResizedCrop, RandomHorizontalFlip, ToTensor, Normalize."
    with pytest.raises(TypeError, match="takes a transform"):
        fuse(pipeline.transforms)


@pytest.mark.parametrize("with_tail", [False, True])
def test_a_difference_delivers_the_original_and_ends_fusing(v1, wrong_kernel, with_tail):
    pipeline = v1.Compose([v1.Resize(9)] + [v1.ToTensor()] * with_tail)
    fused = fuse(pipeline)
    with pytest.warns(RuntimeWarning, match="differed"):
        assert_same(fused(noise(30, 30)), pipeline(noise(30, 30)))
    assert_same(fused(noise(40, 30)), pipeline(noise(40, 30)))


def test_an_unknown_pillow_fails_the_proof(v1, fusing_may_end, monkeypatch):
    from PIL import Image

    from pinlane.vision import proof

    resize = Image.Image.resize
    monkeypatch.setattr(Image.Image, "resize", lambda *given: resize(*given).point(lambda v: v | 1))
    monkeypatch.setattr(proof, "pass_order", proof.pass_order.__wrapped__)
    fused = fuse(v1.Resize(9))
    with pytest.warns(RuntimeWarning, match="installed Pillow"):
        assert_same(fused(noise(30, 30)), v1.Resize(9)(noise(30, 30)))
    assert "Fused" not in fused.report


def test_the_proof_accepts_one_order_of_passes_only(monkeypatch):
    from pinlane.vision import proof

    others = [order for order in proof._ORDERS if order is not proof.pass_order()]
    assert len(others) == len(proof._ORDERS) - 1
    monkeypatch.setattr(proof, "_ORDERS", others)
    assert proof.pass_order.__wrapped__() is None


@pytest.mark.parametrize(
    "change",
    [
        {"x": (1, 1, 20, 8, 0, 1, 8)},
        {"x": (0, -1, 20, 8, 0, 1, 8)},
        {"x": (0, 2, 5, 8, 0, 1, 8)},
        {"y": (-1, 1, 5, 8, 0, 1, 8)},
        {"y": (0, 1, 10, 8, 1, 1, 8)},
        {"y": (0, 1, 10, 9, 0, 1, 9)},
        {"y": (0, 1, 0, 8, 0, 1, 8)},
        {"strides": (64, 1, 9)},
        {"strides": (64, -1, 8)},
        {"nbytes": 191},
        {"table": 256},
    ],
    ids=str,
)
def test_the_kernel_checks_bounds_before_it_writes(change):
    from pinlane.vision import kernel, pixels

    image = noise(20, 10)
    out = np.zeros(192, np.uint8)

    def render(
        x=(0, 1, 20, 8, 0, 1, 8),
        y=(0, 1, 10, 8, 0, 1, 8),
        strides=(64, 1, 8),
        nbytes=192,
        table=768,
    ):
        target = (out.ctypes.data, 8, 8, *strides)
        kernel.render(
            pixels.rows_of(image.im), x, y, 2, False, target, nbytes, np.ones(table, np.uint8)
        )

    with pytest.raises(IndexError):
        render(**change)
    assert not out.any()
    render()
    assert out.all()
