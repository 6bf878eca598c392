import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pinlane.system.sizes import GIB, MIB, format_size, parse_limit


@pytest.mark.parametrize(
    ("typed", "nbytes"),
    [
        ("4GiB", 4 * GIB),
        ("4 gb", 4 * 10**9),
        ("512M", 512 * MIB),
        ("1.5G", 3 * GIB // 2),
        (".5Gi", GIB // 2),
        (" 2 TB\n", 2 * 10**12),
        ("8k", 8192),
        ("1_000", 1000),
        ("100 bytes", 100),
        ("0", 0),
        ("Unlimited", None),
        (4096, 4096),
        (4e9, 4 * 10**9),
        (np.int64(7), 7),
    ],
)
def test_sizes_are_read_as_people_type_them(typed, nbytes):
    assert parse_limit(typed, "the setting") == nbytes


@pytest.mark.parametrize(
    "typed", ["", "lots", "-1G", "1,5G", "1.5", "4 GiBs", "G", "1.2.3M", "50%", -1, 0.5, True, b"4"]
)
def test_nonsense_names_the_setting_and_the_value(typed):
    with pytest.raises((TypeError, ValueError), match=r"^the setting must be") as caught:
        parse_limit(typed, "the setting")
    assert repr(typed) in str(caught.value)


@given(st.integers(0, 1 << 50))
def test_a_printed_size_can_be_typed_back(nbytes):
    assert parse_limit(format_size(nbytes), "it") == pytest.approx(nbytes, rel=0.05)
