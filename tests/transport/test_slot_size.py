import itertools
import random

import pytest

from pinlane.system.sizes import MIB
from pinlane.transport.slot_size import SlotSize

SIZES = {
    "lognormal": lambda rng, step: int(MIB * rng.lognormvariate(0, 1)),
    "rare giants": lambda rng, step: 64 * MIB if step % 100 == 0 else 4096,
    "rising": lambda rng, step: 1000 * (step + 1),
}


@pytest.mark.parametrize("sizes", SIZES)
def test_the_size_fits_every_batch_and_settles(sizes):
    size, rng, seen = SlotSize(), random.Random(0), []
    for step in range(5000):
        size.observe(used := SIZES[sizes](rng, step))
        assert size.nbytes >= used
        seen.append(size.nbytes)
    assert sum(a != b for a, b in itertools.pairwise(seen[500:])) <= 11
