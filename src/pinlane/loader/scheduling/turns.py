"""torch's rule for which worker gets the next batch."""


class Turns:
    """A round robin. Moving a batch to another worker would change its random augmentation."""

    def __init__(self, ended: list[bool], first: int, depth: int, in_order: bool) -> None:
        """`depth` is `prefetch_factor * num_workers`, and `first` is the worker to begin with."""
        self.ended = ended
        """For each worker, whether its iterable dataset has run out."""
        self.load = [0] * len(ended)
        """For each worker, how many of its batches have not been handed out."""
        self.next = first
        self.is_plain = in_order and not any(ended)
        """Whether it is simply the turn of `next`, modulo the number of workers."""
        self._depth = depth
        self._in_order = in_order

    def end(self, worker: int) -> None:
        """Note that a worker's iterable dataset has run out."""
        self.ended[worker] = True
        self.is_plain = False

    def whose(self) -> int | None:
        """Return the worker whose turn it is, or None if none may have another batch."""
        count = len(self.ended)
        for turn in range(self.next, self.next + count):
            worker = turn % count
            if not self.ended[worker] and (
                self._in_order or self.load[worker] < self._depth // self.ended.count(False)
            ):
                return worker
        return None
