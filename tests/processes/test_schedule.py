from dataclasses import dataclass

from hypothesis import given
from hypothesis import strategies as st

from pinlane.processes.schedule import Schedule


@dataclass(eq=False)
class Task:
    worker: int
    number: int


def play(workers, prefetch, in_order, random, count=30):
    """Results arrive in any order that keeps each worker's own."""
    schedule = Schedule([False] * workers, 0, workers * prefetch, in_order)
    numbers, owed, delivered = iter(range(count)), [[] for _ in range(workers)], []

    def issue():
        if (number := next(numbers, None)) is not None:
            task = Task(schedule.next_worker(), number)
            schedule.issue(task)
            owed[task.worker].append(task)
            assert len(owed[task.worker]) <= prefetch

    for _ in range(workers * prefetch):
        issue()
    while schedule.pending:
        if (task := schedule.ready()) is None:
            schedule.arrive(random.choice([queue for queue in owed if queue]).pop(0))
        else:
            schedule.hand_out(task)
            delivered.append(task)
            issue()
    return delivered


@given(st.integers(1, 5), st.integers(1, 3), st.randoms())
def test_in_order_is_a_round_robin_whatever_the_timing(workers, prefetch, random):
    delivered = play(workers, prefetch, True, random)
    assert [(t.number, t.worker) for t in delivered] == [(n, n % workers) for n in range(30)]


@given(st.integers(1, 5), st.integers(1, 3), st.randoms())
def test_out_of_order_delivers_each_task_once(workers, prefetch, random):
    assert sorted(task.number for task in play(workers, prefetch, False, random)) == list(range(30))


def test_finished_workers_are_skipped():
    assert Schedule([True, True, False], 0, 6, True).next_worker() == 2
    assert Schedule([True, True], 0, 4, True).next_worker() is None
