"""Datasets whose samples take a known time. A sample is an array and its own index.

They do not import torch, so that a peer's worker processes need not either.
"""

import functools
import http.client
import io
import os
import threading
import time

import numpy as np
from PIL import Image

LENGTH = 10**9  # no timing reaches the end
DISTINCT = 31  # arrays in a dataset
DRAWS = 100_003  # waits that are drawn for a dataset, after which they repeat
SIDE = 128


@functools.cache
def jpeg(number: int) -> bytes:
    """One of DISTINCT small photo-like JPEGs."""
    colours = np.random.default_rng(number).integers(256, size=(16, 16, 3), dtype=np.uint8)
    file = io.BytesIO()
    Image.fromarray(colours).resize((SIDE, SIDE), Image.Resampling.BICUBIC).save(file, "JPEG")
    return file.getvalue()


def _decode(file: bytes) -> np.ndarray:
    with Image.open(io.BytesIO(file)) as image:
        return np.array(image)


class Sleeping:
    """Sleeps for a sample's wait, then returns a vector of `items` floats."""

    def __init__(self, waits: np.ndarray, items: int = 1024) -> None:
        self.waits = waits
        self.items = items

    def __len__(self) -> int:
        return LENGTH

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        return self.fetch(index % DISTINCT, self.wait(index)), index

    def __repr__(self) -> str:
        return type(self).__name__

    def wait(self, index: int) -> float:
        """The seconds that this sample waits."""
        return float(self.waits[index % len(self.waits)])

    def content(self, number: int) -> np.ndarray:
        """The array of every sample whose index is `number` modulo DISTINCT."""
        return np.full(self.items, number, np.float32)

    def fetch(self, number: int, wait: float) -> np.ndarray:
        if wait:
            time.sleep(wait)
        return self.content(number)


class Remote(Sleeping):
    """Sleeps as if for a read from storage, then decodes a JPEG."""

    def content(self, number: int) -> np.ndarray:
        return _decode(jpeg(number))


_thread = threading.local()


class Http(Remote):
    """Gets each JPEG from `server.serve()`, over one kept connection per thread."""

    def __init__(self, waits: np.ndarray, port: int) -> None:
        super().__init__(waits)
        self.port = port

    def fetch(self, number: int, wait: float) -> np.ndarray:
        owner = os.getpid(), self.port  # a forked worker must not use its parent's connection
        if getattr(_thread, "owner", None) != owner:
            _thread.owner = owner
            _thread.connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        _thread.connection.request("GET", f"/{number}/{wait:.6f}")
        response = _thread.connection.getresponse()
        if response.status != http.HTTPStatus.OK:
            raise OSError(f"The benchmark's server answered {response.status}.")
        return _decode(response.read())

    def close(self) -> None:
        """Close the calling thread's connection."""
        if connection := getattr(_thread, "connection", None):
            connection.close()


def log_normal_waits() -> np.ndarray:
    """A median of 30 ms, with a sigma of 0.5."""
    return np.random.default_rng(0).lognormal(np.log(0.030), 0.5, DRAWS)


def uneven_waits() -> np.ndarray:
    """4 ms, but 160 ms for one sample in fifty, at random."""
    return np.where(np.random.default_rng(0).random(DRAWS) < 1 / 50, 0.160, 0.004)
