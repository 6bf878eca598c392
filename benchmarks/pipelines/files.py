"""The files that the real pipelines read. They are small enough to stay in the page cache."""

import io
import tarfile
from pathlib import Path

import numpy as np

from benchmarks.workloads import jpeg_files

IMAGES = 512
CLASSES = 8
SHARDS = 4
ROWS = 2048
ROW_FLOATS = 16_384  # 64 KiB


def write(root: Path) -> None:
    """Fill `root` with a folder of JPEGs for each class, tar shards of them, and an HDF5 file."""
    import h5py

    jpegs = jpeg_files()
    for shard in range(SHARDS):
        with tarfile.open(root / f"shard{shard}.tar", "w") as archive:
            for number in range(shard, IMAGES, SHARDS):
                jpeg = jpegs[number % len(jpegs)]
                label = number % CLASSES
                folder = root / "images" / f"class{label}"
                folder.mkdir(parents=True, exist_ok=True)
                (folder / f"{number}.jpg").write_bytes(jpeg)
                for suffix, content in (("jpg", jpeg), ("cls", b"%d" % label)):
                    member = tarfile.TarInfo(f"{number}.{suffix}")
                    member.size = len(content)
                    archive.addfile(member, io.BytesIO(content))
    with h5py.File(root / "rows.h5", "w") as file:
        file["rows"] = np.random.default_rng(0).random((ROWS, ROW_FLOATS), dtype=np.float32)
