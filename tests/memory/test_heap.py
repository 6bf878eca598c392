import itertools

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import Bundle, RuleBasedStateMachine, consumes, invariant, multiple, rule

from pinlane.memory.heap import Heap


class HeapMachine(RuleBasedStateMachine):
    """Against a model that is only the set of bytes in use."""

    blocks = Bundle("blocks")

    def __init__(self):
        super().__init__()
        self.heap, self.end = Heap(), 0
        self.segments, self.used = {}, set()

    def gaps(self):
        """(size, address) of each longest run of free bytes."""
        found = []
        for start, size in self.segments.items():
            for used, run in itertools.groupby(range(start, start + size), self.used.__contains__):
                if not used:
                    addresses = list(run)
                    found.append((len(addresses), addresses[0]))
        return sorted(found)

    @rule(size=st.integers(1, 60))
    def add_a_segment_right_behind_the_last(self, size):
        self.heap.add(self.end, size)
        self.segments[self.end] = size
        self.end += size

    @rule(target=blocks, size=st.integers(1, 20))
    def take_the_best_fit(self, size):
        best = next((address for gap, address in self.gaps() if gap >= size), None)
        block = self.heap.take(size)
        if best is None:
            assert block is None
            return multiple()
        assert (block.address, block.nbytes) == (best, size)
        self.used |= set(range(best, best + size))
        return block

    @rule(block=consumes(blocks))
    def give(self, block):
        self.used -= set(range(block.address, block.address + block.nbytes))
        self.heap.give(block)

    @rule()
    def remove_an_idle_segment(self):
        idle = self.heap.idle()
        assert [(s.nbytes, s.address) for s in idle] == [
            (size, address) for size, address in self.gaps() if self.segments.get(address) == size
        ]
        for segment in idle[:1]:
            self.heap.remove(segment)
            del self.segments[segment.address]

    @invariant()
    def free_neighbours_are_merged_within_their_segment_only(self):
        blocks = [block for segment in self.heap.segments.values() for block in segment.blocks()]
        assert sorted((b.nbytes, b.address) for b in blocks if b.free) == self.gaps()
        assert sum(block.nbytes for block in blocks) == sum(self.segments.values())


TestHeap = HeapMachine.TestCase
TestHeap.settings = settings(max_examples=30, stateful_step_count=50)
