"""From any view to the one object that keeps its memory allocated."""

import atexit
import functools
import threading
import weakref
from multiprocessing.shared_memory import SharedMemory
from typing import Any

import numpy as np

from pinlane.arrays import leaves, ndarrays
from pinlane.arrays.leaves import tensors_on
from pinlane.memory import in_place
from pinlane.memory.lease import Lease, SubBlock
from pinlane.pinning.capsules import Imported
from pinlane.pinning.dlpack import PinnedArray
from pinlane.system import forks, torch_private
from pinlane.system.references import references_outside


def _behind(obj: Any) -> Any:
    """What `obj` borrows its bytes from, or None."""
    if isinstance(obj, memoryview):
        return obj.obj
    if type(obj) is PinnedArray:
        return obj._array
    # `as_strided` puts an object of its own between two arrays.
    if isinstance(obj, np.ndarray | Imported | SubBlock) or type(obj).__name__ == "DummyArray":
        return obj.base
    return None


def root_of(view: Any) -> Any:
    """A torch storage, a buffer such as an mmap, or the last array before something opaque."""
    root = obj = view
    while (obj := _behind(obj)) is not None:
        if isinstance(obj, np.ndarray) or leaves.is_tensor(obj) or has_buffer(obj):
            root = obj
    return root.untyped_storage() if leaves.is_tensor(root) else root


def has_buffer(obj: Any) -> bool:
    try:
        memoryview(obj).release()
    except (TypeError, BufferError):
        return False
    return True


def storage_use_count(array: Any) -> int:
    """How many live tensors or arrays share the storage of `array`, itself included.

    Args:
        array: A tensor, or a NumPy array or `PinnedArray` that lies in a tensor or in memory that
            pinlane allocated.

    Returns:
        1 if nothing else can see a write to it.

    Raises:
        TypeError: It is not an array.
        ValueError: It is a NumPy array whose views cannot be counted.

    Example:
        >>> pinlane.storage_use_count(pinlane.empty(8, torch.uint8))
        1
    """
    if not (isinstance(array, np.ndarray | PinnedArray) or leaves.is_tensor(array)):
        raise TypeError(
            f"storage_use_count() takes a tensor or an array; got {type(array).__name__}"
        )
    obj = array
    while obj is not None and not leaves.is_tensor(obj):
        if type(_behind(obj)) in (Lease, SubBlock):
            # Only views refer to the array over a lease, since the user never gets it.
            box = [obj]
            obj = None
            return references_outside(box)
        obj = _behind(obj)
    if obj is None:
        raise ValueError(
            "pinlane did not allocate this array, and NumPy does not tell the views of an array "
            "from its other references. Pass a tensor, or an array from pinlane.empty()."
        )
    return tensors_on(obj.untyped_storage())


class Owner:
    """Holds a root for in-place pins.

    There is one Owner per root: liveness uses reference counts, so two would keep each other's
    pin alive.
    """

    # They are released in this order, as in `let_go`. A `__del__` would swallow Ctrl-C.
    __slots__ = ("__weakref__", "_export", "_root", "end", "start")

    def __init__(self, root: Any) -> None:
        self._export: memoryview | None = None  # while it lasts, `close` and `resize` refuse
        self._root = root
        if isinstance(root, SharedMemory):
            if root.buf is None:
                raise ValueError(f"The SharedMemory {root.name!r} is closed.")
            self._export = memoryview(root.buf)
        elif not isinstance(root, np.ndarray):
            self._export = memoryview(root)
        array = root if self._export is None else np.asarray(self._export)
        self.start, nbytes = ndarrays.extent(array).range
        self.end = self.start + nbytes

    def in_use(self) -> bool:
        exported = self._export is not None and self._export.obj is self._root
        return references_outside([self._root]) > 1 + exported  # one is `_root` itself

    def guard(self) -> None:
        """Stop the bytes from moving. Only those of a torch storage can."""

    def let_go(self) -> None:
        self._export = None  # first: the `__del__` of a SharedMemory closes it
        self._root = None


class StorageOwner(Owner):
    """Holds a torch storage, whose bytes torch could move, and so free under the pin."""

    def __init__(self, root: Any) -> None:
        self._root = root
        self._export = None
        self.start = root.data_ptr()
        self.end = self.start + root.nbytes()

    def in_use(self) -> bool:
        if self._root is None or self._root.data_ptr() != self.start:
            return False
        return tensors_on(self._root) > 0 or super().in_use()

    def guard(self) -> None:
        leaves.adapter().as_bytes(self._root).numpy()  # the one public way to forbid `resize_`
        for move in (torch_private.share_by_descriptor, torch_private.share_by_name):
            setattr(self._root, move.__name__, _unpinning_first(move, weakref.ref(self._root)))


def _unpinning_first(move: Any, reference: "weakref.ref[Any]") -> Any:
    def share(*args: Any, **kwargs: Any) -> Any:
        storage: Any = reference()
        if not storage.is_shared():
            in_place.unpin([(storage.data_ptr(), storage.data_ptr() + storage.nbytes())])
        return move(storage, *args, **kwargs)

    return share


_owners: dict[int, weakref.ref[Owner]] = {}  # a WeakValueDictionary's callback would swallow Ctrl-C
_lock = threading.RLock()


def owner_of(root: Any) -> Owner:
    """Return the one Owner of a root, made on first use."""
    is_storage = hasattr(root, "data_ptr")
    with _lock:
        owner = known() if (known := _owners.get(id(root))) else None
        if owner is not None and is_storage and owner.start != root.data_ptr():
            owner.let_go()  # native code has moved its bytes
            owner = None
        if owner is None:
            owner = StorageOwner(root) if is_storage else Owner(root)
            _owners[id(root)] = weakref.ref(owner, functools.partial(_owners.pop, id(root)))
    return owner


def _live_owners() -> list[Owner]:
    return [owner for known in list(_owners.values()) if (owner := known())]


@forks.in_child
def _abandon() -> None:
    global _lock
    _lock = threading.RLock()
    for owner in _live_owners():
        owner.let_go()
    _owners.clear()


@atexit.register
def _allow_closing() -> None:
    """Release the buffers at exit, or a SharedMemory that is still pinned could not close."""
    for owner in _live_owners():
        owner._export = None
