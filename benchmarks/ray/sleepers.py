"""Samples that sleep, so that a small machine can stand in for many nodes. It imports no torch."""

import time

import numpy as np

BATCH_SIZE = 8
SAMPLE_SECONDS = 0.04


def sleep_on_row(row: dict[str, int]) -> dict[str, np.ndarray]:
    time.sleep(SAMPLE_SECONDS)
    return {"values": np.full(3072, row["id"], np.float32)}


class Sleepers:
    def __len__(self) -> int:
        return 1000

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        return sleep_on_row({"id": index})
