"""The generators of a dataset that threads or tasks share, and that so cannot follow the seed."""

import threading

from torch.utils.data import get_worker_info

from pinlane.loader.contents import generators
from pinlane.loader.contents.walk import Find
from pinlane.loader.sampling.seeds import derive
from pinlane.system.warn import warn


class SharedGenerators:
    """The generators that concurrent fetches share. Seeding them per sample would repeat draws."""

    def __init__(self, dataset: object) -> None:
        self._dataset = dataset
        self._lock = threading.Lock()
        self._finds: list[Find] | None = None
        self._objects: dict[int, object] = {}  # all that the original dataset holds
        self._reached: set[int] = set()  # those of them that a fetch can reach
        self._key: int | None = None
        self._unused: list[tuple[Find, str]] = []
        self._calls = 0

    def holds(self, find: Find) -> bool:
        """Whether something in the dataset that a thread reads is the original's too."""
        self._survey()
        if id(find.value) in self._objects:
            self._reached.add(id(find.value))
        return id(find.value) in self._objects or find.is_static

    def is_watching(self) -> bool:
        """Whether there is a generator that would be worth a warning if it were used."""
        return bool(self._unused)

    def before_fetch(self, key: int, seed: int) -> None:
        """Seed them once in each epoch and worker, and warn when one turns out to be used."""
        self._calls += 1
        if key == self._key and not (self._unused and self._calls.bit_count() == 1):
            return
        finds = self._survey()
        with self._lock:
            used = [f for f, mark in self._unused if generators.stream_mark(f.value) != mark]
            if key != self._key:
                self._begin_epoch([find for find in finds if self._is_reached(find)], seed)
                self._key = key
            if used:
                self._unused = []
                warn(
                    f"Concurrent fetches share the generator {used[0].path}, so its draws differ "
                    "from run to run. To repeat them, use a generator of the sample's own, such as "
                    "np.random.default_rng(pinlane.sample_seed())."
                )

    def _survey(self) -> list[Find]:
        with self._lock:
            if self._finds is None:
                self._finds = list(generators.find(self._dataset, enter=self._note))
                self._objects |= {id(find.value): find.value for find in self._finds}
            return self._finds

    def _note(self, find: Find) -> bool:
        self._objects[id(find.value)] = find.value
        if issubclass(type(find.value), threading.local):  # each thread must look for itself
            for step in find.chain():
                self._objects.pop(id(step.value), None)
            return False
        return True

    def _is_reached(self, find: Find) -> bool:
        """Not if the threads use copies of it. Before any thread has looked, none has a copy."""
        steps = (id(step.value) in self._reached for step in find.chain())
        return not self._reached or find.is_static or any(steps)

    def _begin_epoch(self, finds: list[Find], seed: int) -> None:
        if get_worker_info() is not None:  # the trainer's own go on from where they are
            salts: dict[str, int] = {}
            for find in finds:
                salt = salts.setdefault(generators.twin_mark(find), len(salts))
                generators.seeder(find.value)(derive(seed, salt) & 0xFFFFFFFF)
        self._unused = [(find, generators.stream_mark(find.value)) for find in finds]
