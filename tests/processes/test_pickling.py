"""What reaches workers that are not forked."""

import subprocess
import sys

import pytest

from tests.support import ROOT, run_python

METHODS = ["spawn", "forkserver"]


@pytest.mark.parametrize("method", METHODS)
def test_job_is_pickled_once_and_start_does_not_wait_for_imports(method):
    run_python(f"""
        import os, time
        from multiprocessing.reduction import ForkingPickler
        from pinlane.processes import process
        from tests.processes import jobs

        state = "set on import"
        pickles = []

        class Job:
            def __getstate__(self):
                pickles.append(1)
                return vars(self)

            def __call__(self, channel, pipe):
                with self.lock:
                    self.count.value += 1
                self.queue.put(len(self.large))
                pipe.send("through the argument")
                jobs.echo(channel, (state, self.odd, self.guarded(), self.double(2)))

        class Odd:
            pass

        if __name__ == "__main__":
            def guarded():
                return "guarded"

            state = "set by the trainer"
            ForkingPickler.register(Odd, lambda _: (str, ("reduced",)))
            context, job = multiprocessing.get_context({method!r}), Job()
            context.set_forkserver_preload([])
            job.lock, job.count, job.queue = context.Lock(), context.Value("i"), context.Queue()
            job.large, job.odd, job.guarded = bytes(5_000_000), Odd(), guarded
            job.double = lambda value: 2 * value
            reader, job.pipe = context.Pipe(duplex=False)
            workers = process.start(context, job, [job.pipe] * 3)
            open("started", "w").close()
            for worker in workers:
                assert jobs.reply(worker) == ("set on import", "reduced", "guarded", 4)
                assert (job.queue.get(), reader.recv()) == (5_000_000, "through the argument")
            assert (len(pickles), job.count.value) == (1, 3)
            process.stop(workers)
        else:
            while not os.path.exists("started"):
                time.sleep(0.01)
    """)


@pytest.mark.parametrize(
    ("method", "strategy"),
    [
        ("forkserver", "file_descriptor"),
        pytest.param("spawn", "file_system", marks=pytest.mark.full),
    ],
)
def test_tensors_stay_shared_for_every_worker_and_for_later_ones(method, strategy):
    run_python(f"""
        import functools, torch
        from pinlane.processes import process
        from tests.processes import jobs

        def mark(whole, tail, channel, position):
            whole[position] = 1
            jobs.echo(channel, tail.untyped_storage().data_ptr() == whole.data_ptr())

        if __name__ == "__main__":
            torch.multiprocessing.set_sharing_strategy({strategy!r})
            context, marks = multiprocessing.get_context({method!r}), torch.zeros(3)
            context.set_forkserver_preload(["torch"])
            for positions in ([0, 1], [2]):
                job = functools.partial(mark, marks, marks[1:])
                workers = process.start(context, job, positions)
                assert all(map(jobs.reply, workers))
                process.stop(workers)
            assert marks.tolist() == [1, 1, 1]
    """)


NOTEBOOK = """
import collections, dataclasses, multiprocessing, pytest, torch, pinlane

Pair = collections.namedtuple("Pair", "x y")
scale = 3

@dataclasses.dataclass
class Batch:
    pair: Pair
    def scale(self):
        return scale

class Broken(Exception):
    pass

class Data(torch.utils.data.Dataset):
    def __len__(self):
        return 4
    def __getitem__(self, index):
        if index == 3:
            raise Broken(index)
        return Pair(torch.tensor(index * scale), index)

collate = lambda samples: Batch(torch.utils.data.default_collate(samples))
multiprocessing.set_start_method("spawn")
batches = iter(pinlane.DataLoader(Data(), 2, num_workers=1, collate_fn=collate))
batch = next(batches)
assert (type(batch), type(batch.pair), batch.pair.x.tolist()) == (Batch, Pair, [0, 3])
scale = 5
assert batch.scale() == 5  # the trainer's class is untouched
with pytest.raises(Broken):
    next(batches)
"""


@pytest.mark.full
def test_classes_of_a_notebook_reach_the_worker_and_their_instances_come_back():
    # As in a notebook, `__main__` has no file that a worker could run.
    subprocess.run([sys.executable, "-c", NOTEBOOK], cwd=ROOT, check=True, timeout=200)
