"""The copies of one dataset for concurrent fetches, and the watch over what they still share."""

import copy
import gc
import itertools
import mmap
import weakref
from collections.abc import Callable
from typing import Any

from pinlane.loader.contents import generators, open_files
from pinlane.loader.contents.per_thread import buffers, kinds
from pinlane.loader.contents.per_thread.plan import CannotShareError, Plan
from pinlane.loader.contents.per_thread.recipes import Copier
from pinlane.loader.contents.per_thread.rules import SplitCache
from pinlane.loader.contents.per_thread.usage import Code
from pinlane.loader.contents.walk import attributes, walk

_ARCHIVES = (
    "zipfile.ZipFile",
    "tarfile.TarFile",
    "numpy.lib.npyio.",
    "fsspec.implementations.local.",
)
_NEWEST = 64  # items of a growing container that one check looks at


class ThreadCopy:
    """One thread's dataset. Files that it has opened for reading are closed when it is dropped."""

    def __init__(self, plan: Plan, original: object, seed_for: Callable[[str], int]) -> None:
        """`seed_for` gives the seed for one of its generators, from that one's state."""
        copier = Copier(plan.recipes)
        self.dataset = copier(original)
        self.made = copier.made
        self._plan = plan  # it keeps the originals alive
        made = list(self.made.values())
        arrays = (buffers.Buffer.of(v, "") for v in made if issubclass(type(v), buffers.KINDS))
        self._arrays = list(filter(None, arrays))
        self._seed_for = seed_for
        self._seed(list(filter(generators.is_generator, made)))
        weakref.finalize(self, _close_new_files, made, _files_in(made)).atexit = False

    def detached(self, samples: Any) -> Any:
        """Return the samples, copied if they hold memory that this copy's next fetch overwrites."""
        return (
            copy.deepcopy(samples) if self._arrays and any(walk(samples, self._is_own)) else samples
        )

    def _is_own(self, value: Any) -> bool:
        if not issubclass(type(value), buffers.KINDS) or not (
            found := buffers.Buffer.of(value, "")
        ):
            return False
        return any(found.start < own.end and own.start < found.end for own in self._arrays)

    def seed_late_generators(self) -> None:
        """Seed those that its first fetch has made, which other threads may have made alike."""
        known = set(map(id, self.made.values()))
        found = (find for find in generators.find(self.dataset) if not find.is_static)
        self._seed([find.value for find in found if id(find.value) not in known])

    def _seed(self, own: list[Any]) -> None:
        """Generators that are in the same state get the same seed, and so stay in step."""
        for generator, state in [(each, generators.stream_mark(each)) for each in own]:
            generators.seeder(generator)(self._seed_for(state))


class DatasetCopies:
    """Makes copies of a dataset as it is now. Raises CannotShareError if it cannot."""

    def __init__(self, dataset: object, awaits: bool) -> None:
        """`awaits` says that the copies are for the tasks of one thread."""
        self._awaits = awaits
        self._code = Code()
        self._source = self._plan_for(dataset), dataset
        self._shared = Plan(self._code, awaits, is_shared=True)
        self._first: ThreadCopy | None = None
        self._error: CannotShareError | None = None
        self._opened_first: tuple[str, object] = "", None
        plan = self._source[0]
        done: set[object] = set()
        while waiting := [key for key in self._code.variables if key not in done]:
            done.update(waiting)
            for variable, uses in map(self._code.variables.__getitem__, waiting):
                if id(variable.holder) not in plan.own_cells:
                    self._shared.add_variable(variable.path, uses, variable.get)
        self._probes = [(path, read, read()) for path, read in plan.probes + self._shared.probes]
        self._watched = plan.watched + self._shared.watched
        self._contents = {each: [v for _, v in _newest_in(each[1]())] for each in self._watched}
        self.fills_on_first_use = not awaits and bool(plan.fills or plan.fills_in_place)
        self.has_epochs = any(hasattr(type(value), "set_epoch") for value in plan.seen.values())

    def _plan_for(self, dataset: object) -> Plan:
        """Code that is read late may call a method of an object that was planned early."""
        while True:
            known = len(self._code.named), len(self._code.written)
            plan = Plan(self._code, self._awaits)
            plan.add(dataset, "dataset")
            if known == (len(self._code.named), len(self._code.written)):
                return plan

    def make(self, seed_for: Callable[[str], int]) -> ThreadCopy:
        return ThreadCopy(*self._source, seed_for)

    def go_on_from(self, first: ThreadCopy) -> bool:
        """Make later copies from one that has fetched a sample, so that they share what it loaded.

        Returns whether that can be done; it must then be used no more. Otherwise it has opened
        something that each thread must open for itself.
        """
        before = self._source[0]
        try:
            plan = self._plan_for(first.dataset)
        except CannotShareError as error:
            self._opened_first = error.path, error.stream
            return False
        opened = (value for key, value in plan.seen.items() if key not in before.seen)
        if any(type(value) is mmap.mmap and value.tell() for value in opened):
            return False
        self._first = first
        self._source = plan, first.dataset
        self._probes = self._probes + [(path, read, read()) for path, read in plan.probes]
        if not (plan.has_files or before.fills_in_place or _draws(plan) > _draws(before)):
            # The user can then close a client, and the next epoch need not load anything again.
            for original, name in before.fills:
                if name in (filled := attributes(first.made.get(id(original)))):
                    object.__setattr__(original, name, filled[name])
        return True

    def compare_with_first(self, later: ThreadCopy) -> None:
        """Make `check` raise if this copy's first fetch was given the first copy's stream again."""
        path, stream = self._opened_first
        for original, name in self._source[0].fills if stream is not None else ():
            if attributes(later.made.get(id(original))).get(name) is stream:
                reason = "has one position, and is the same object however often it is opened"
                self._error = CannotShareError(path, reason, "Use it only under a lock.")

    def check(self) -> None:
        """Raise ValueError if fetches have changed what they share, or opened a file in it."""
        try:
            if self._error is None:
                self._check()
        except CannotShareError as error:
            self._error = error.with_traceback(None)
        if self._error is not None:
            raise ValueError(*self._error.args)

    def _check(self) -> None:
        for path, read, before in self._probes:
            if read() != before:
                remedy = "Let each fetch work on an array or a file of its own, or use a lock."
                raise CannotShareError(path, "has changed while they ran", remedy)
        for watched in self._watched:
            path, read = watched
            contents = _newest_in(read())
            known = set(map(id, self._contents[watched]))
            for place, value in contents:
                if id(value) not in known and kinds.data_bytes(value, _never) is None:
                    Plan(Code(), self._awaits, is_shared=True).add(value, path + place)
            self._contents[watched] = [value for _, value in contents]


def _never(record: object) -> bool:
    return False


def _draws(plan: Plan) -> int:
    return sum(map(generators.is_generator, plan.seen.values()))


def _newest_in(value: Any) -> list[tuple[str, Any]]:
    """What fetches may have put in a shared name, each with the end of its path."""
    if isinstance(value, kinds.CACHED_FUNCTION):
        kept = gc.get_referents(value)  # the results, or a dict of them
        tables = [each for each in kept if type(each) is dict and each is not vars(value)]
        results = [each for each in kept[:_NEWEST] if not callable(each) and type(each) is not dict]
        results += [item for table in tables for _, item in _newest_in(table)]
        return [("(...)", result) for result in results]
    if type(value) is list or issubclass(type(value), dict):
        items = value if type(value) is list else dict.values(value)
        return [("[...]", item) for item in list(itertools.islice(reversed(items), _NEWEST))]
    held = {} if kinds.is_for_sharing(value) or callable(value) else attributes(value)
    if any(map(kinds.is_lock, held.values())):  # its own code says what the lock guards
        held = {}
    return [("", value), *((f".{name}", item) for name, item in held.items())]


def _files_in(objects: list[Any], depth: int = 2) -> list[Any]:
    """The files that these objects hold, or that an archive of theirs holds."""
    found = []
    for each in objects:
        own = each.maps[0] if type(each) is SplitCache else each
        for held in list((own if type(own) is dict else attributes(own)).values()):
            if type(held) in open_files.BUILTIN:
                found.append(held)
            elif depth and (type(held) is SplitCache or kinds.is_named(type(held), _ARCHIVES)):
                found += _files_in([held], depth - 1)
    return found


def _close_new_files(objects: list[Any], old: list[Any]) -> None:
    """A worker's files close when it exits. Left to Python, each would give a ResourceWarning."""
    for file in _files_in(objects):
        if file not in old and not file.closed and not file.writable():
            file.close()
