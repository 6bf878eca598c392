"""`pinlane.check` finds each mistake, raises no false alarm, and changes nothing."""

import itertools
import multiprocessing
import os
import random
import socket
import tempfile
import threading
import time
import types

import numpy as np
import pytest
import torch
from torch.utils import data

import pinlane
from pinlane.checking.draws import first_states
from pinlane.checking.fingerprints import differing, fingerprint
from pinlane.checking.trials import Trials
from pinlane.loader.replay import randomness
from tests.checking.datasets import (
    Counting,
    Flip,
    Items,
    Rows,
    Unseeded,
    contiguous,
    entropy,
    noisy,
    own_noise,
    strided,
)
from tests.support import children


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
    np.random.seed(0)
    random.seed(0)


def check(loader):
    return pinlane.check(loader, timeout=600)


def found(loader):
    report = check(loader)
    assert report.ok == (not report.findings)
    assert "the loader raised" not in " ".join(report.not_judged), report
    return [(finding.kind, finding.attribute) for finding in report.findings]


def torchs(dataset, **options):
    return data.DataLoader(dataset, **{"batch_size": 4, "num_workers": 2} | options)


def test_a_copied_generator_is_named_and_its_fix_mends_it():
    def make(self, index):
        self.unused.random()
        return self.flip(index + 1)

    loader = torchs(Rows(make, flip=Flip(), unused=random.Random(1)), shuffle=True)
    report = check(loader)
    [finding] = report.findings
    assert (finding.kind, finding.attribute) == ("repeated_draws", "dataset.flip.rng")
    assert "every worker and every epoch" in finding.problem
    assert 'seed="auto"' in finding.fix
    assert str(report).startswith("pinlane check: 1 mistake found\ndataset.flip.rng: every")
    with pinlane.install(seed="auto"):
        report = check(loader)
    assert report.ok
    assert "the batches are those of a plain loader with this seed" in report.passed


def lazily_made(self, index):
    self.rng = self.rng or random.Random(0)
    return own_noise(self, index)


def shuffled(self):
    return random.sample(range(24), 24)


def numpy_noise(self, index):
    return index + np.random.random()


MISTAKES = {
    "epochs get the same seeds": (
        lambda: torchs(Rows(numpy_noise), shuffle=True, worker_init_fn=np.random.seed),
        ("repeated_draws", "worker_init_fn"),
    ),
    "a generator made on first use": (
        lambda: torchs(Rows(lazily_made, rng=None), persistent_workers=True),
        ("repeated_draws", "dataset.rng"),
    ),
    "a stream's transform": (
        lambda: torchs(Items(lambda s: map(s.flip, strided(range(1, 65))), flip=Flip())),
        ("repeated_draws", "dataset.flip.rng"),
    ),
    "an undivided stream": (
        lambda: torchs(Items(lambda s: itertools.count()), batch_size=128),
        ("duplicate_items", "dataset.__iter__"),
    ),
    "an undivided stream that is shuffled": (
        lambda: torchs(Items(shuffled)),
        ("duplicate_items", "dataset.__iter__"),
    ),
    "a stream that each worker shuffles, and then divides": (
        lambda: torchs(Items(lambda s: strided(shuffled(s)))),
        ("duplicate_items", "dataset.__iter__"),
    ),
    "a generator without a seed": (
        lambda: torchs(Unseeded(), num_workers=0),
        ("not_repeatable", "dataset.rng"),
    ),
    "entropy in the dataset": (
        lambda: torchs(Rows(entropy), num_workers=0),
        ("not_repeatable", "dataset"),
    ),
    "entropy in collate_fn": (
        lambda: torchs(Rows(), num_workers=0, collate_fn=entropy),
        ("not_repeatable", "collate_fn"),
    ),
    "entropy in the sampler": (
        lambda: torchs(Rows(), num_workers=0, sampler=Items(lambda s: map(entropy, range(32)))),
        ("not_repeatable", "sampler"),
    ),
    "a stream that forgets its position": (
        lambda: pinlane.DataLoader(Counting(forgets=True), 4),
        ("resume", "dataset"),
    ),
}


@pytest.mark.full
@pytest.mark.parametrize("name", MISTAKES)
def test_mistake_is_found(name):
    make, expected = MISTAKES[name]
    assert found(make()) == [expected]


def test_an_option_that_changes_the_batches_is_named():
    def on_main_thread(self, index):
        return threading.current_thread() is threading.main_thread()

    loader = pinlane.DataLoader(Rows(on_main_thread), 4, num_workers=1, seed=0, concurrency=2)
    assert found(loader) == [("differs_from_reference", "concurrency")]


def seeded_by_index(self, index):
    self.rng.seed(index)
    return self.rng.random()


def shuffled_then_divided(self):
    return strided(self.rng.permutation(64))


RIGHT = {
    "constant values": lambda: torchs(Rows(lambda s, i: 1)),
    "one flip": lambda: torchs(Rows(lambda s, i: torch.rand(()) < 0.5), batch_size=1),
    "replacement": lambda: torchs(Rows(), sampler=data.RandomSampler(range(2), True, 32)),
    "seeded by the index": lambda: torchs(Rows(seeded_by_index, rng=random.Random(0))),
    "no set_epoch yet": lambda: torchs(Rows(), sampler=data.DistributedSampler(range(31), 2, 1)),
    "a random stream": lambda: torchs(Items(lambda s: iter(random.random, 2)), batch_size=128),
    "a constant stream": lambda: torchs(Items(lambda s: itertools.repeat(1)), batch_size=128),
    "pairs, divided": lambda: torchs(Items(lambda s: strided(i // 2 for i in range(64)))),
    "twice over, divided": lambda: torchs(Items(lambda s: contiguous([*range(32)] * 2))),
    "one shuffle for all": lambda: torchs(
        Items(shuffled_then_divided, rng=np.random.default_rng(0))
    ),
    "divided, then shuffled": lambda: torchs(
        Items(lambda s: np.random.permutation(list(strided(range(32)))))
    ),
    "divided, then drawn with replacement": lambda: torchs(
        Items(lambda s: np.random.choice(list(strided(range(32))), 16))
    ),
    "other draws after a resume": lambda: pinlane.DataLoader(Rows(noisy), 4, num_workers=2),
}


@pytest.mark.full
@pytest.mark.parametrize("name", RIGHT)
def test_no_false_alarm(name):
    assert found(RIGHT[name]()) == []


@pytest.mark.full
def test_noise_that_each_sample_keeps_may_be_on_purpose():
    report = check(torchs(Rows(own_noise, rng=np.random.default_rng(0)), num_workers=1))
    assert report.ok
    assert report.not_judged[0].startswith("dataset.rng gives the same batches in every epoch.")


@pytest.mark.full
def test_a_seed_is_not_offered_for_global_draws_on_threads(monkeypatch):
    # The threads of two runs may also agree by chance.
    monkeypatch.setattr(Trials, "unstable", ["batch[0]", "batch[1]"])
    [finding] = check(pinlane.DataLoader(Rows(noisy), 4, concurrency=2)).findings
    assert finding.attribute == "concurrency"
    assert "sample_seed()" in finding.fix


@pytest.mark.parametrize("rng", [random.Random(), np.random.default_rng(2**128 // 3)])
def test_a_generator_that_may_have_had_a_seed_is_not_judged(rng):
    report = check(torchs(Rows(own_noise, rng=rng), num_workers=0))
    assert report.ok
    assert report.passed == []
    assert "two runs: they agree only if dataset.rng was given a seed." in report.not_judged


@pytest.mark.full
def test_spawned_workers_are_watched_too():
    dataset = Rows(own_noise, rng=np.random.default_rng(0))
    loader = torchs(dataset, num_workers=1, multiprocessing_context="spawn")
    traces = Trials(loader, 2, time.monotonic() + 600).run(spied=True).traces
    assert [sorted(first_states(trace)) for trace in traces] == [["dataset.rng"]]


@pytest.mark.full
def test_local_workers_stand_in_for_rays():
    loader = pinlane.DataLoader(Rows(), num_workers=1, worker_method="ray")
    trials = Trials(loader, 2, time.monotonic() + 600)
    extra = trials.run().extra
    assert (extra.worker_method, extra.seed) == ("multiprocessing", "auto")


def test_a_right_loader_passes_every_part():
    report = check(pinlane.DataLoader(Counting(forgets=False), 4, pin_memory=True))
    assert report.passed == [
        "two runs with the same seed agree",
        "a resume continues the run",
        "the batches are those of torch's loader",
    ]
    assert report.ok
    assert report.not_judged == []


def test_nothing_in_the_caller_changes():
    def make(self, index):
        self.calls.append(index)
        self.shared += 1
        with self.count.get_lock():
            self.count.value += 1
        return self.rng.random(), self.file.read(1), self.readable.read(1)

    with tempfile.NamedTemporaryFile(buffering=0) as file, open(file.name, "rb", 0) as readable:
        file.write(bytes(range(256)))
        file.seek(0)
        dataset = Rows(
            make, calls=[], rng=np.random.default_rng(0), file=file.file, readable=readable
        )
        dataset.shared = torch.zeros(()).share_memory_()
        dataset.count = multiprocessing.Value("i")
        generator = torch.Generator().manual_seed(1)
        loader = pinlane.DataLoader(dataset, 4, shuffle=True, generator=generator)

        def everything():
            return (
                (
                    randomness.capture([generator]),
                    dataset.rng.bit_generator.state,
                    dict(vars(loader)),
                ),
                (list(dataset.calls), dataset.shared.item(), dataset.count.value),
                (file.tell(), readable.tell(), loader.state_dict(), loader.stats().batches),
            )

        before = everything()
        assert "two runs with the same seed agree" in check(loader).passed
        assert everything() == before
    assert children() == []


@pytest.mark.parametrize("kind", [data.DataLoader, pinlane.DataLoader])
def test_an_epoch_in_progress_goes_on(kind):
    loader = kind(Rows(), 4, num_workers=1, persistent_workers=True)
    batches = iter(loader)
    first = next(batches)
    assert "two runs with the same seed agree" in check(loader).passed
    assert torch.cat([first, *batches]).tolist() == list(range(32))


def test_a_connection_of_the_caller_is_not_read():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        theirs.sendall(b"abc")
        report = check(torchs(Rows(lambda s, i: ours.recv(1)), num_workers=0))
        assert ours.recv(3) == b"abc"
    assert report.passed == []
    assert "the loader raised OSError" in report.not_judged[0]


def test_a_dataset_that_hangs_or_crashes_is_not_judged():
    report = pinlane.check(torchs(Rows(lambda s, i: threading.Event().wait())), timeout=0.5)
    assert str(report).startswith(
        "pinlane check: nothing was judged\nNot judged: anything: the time"
    )
    report = check(torchs(Rows(lambda s, i: os._exit(1)), num_workers=0))
    assert report.not_judged == ["anything: the loader crashed in a forked process."]
    assert children() == []


def test_an_error_is_quoted_as_text():
    def fail(self, index):
        raise ValueError("bad \x1b[2J file")

    wrapper = types.SimpleNamespace(loader=torchs(Rows(fail)))
    assert str(check(wrapper)).endswith("the loader raised ValueError: bad \\x1b[2J file.")


def test_bad_arguments_are_refused():
    with pytest.raises(TypeError, match=r"check\(\) needs a torch DataLoader"):
        pinlane.check([1, 2])
    with pytest.raises(ValueError, match="batches must be an integer from 2 up"):
        pinlane.check(torchs(Rows()), 1)
    with pytest.raises(ValueError, match="timeout must be"):
        pinlane.check(torchs(Rows()), timeout=float("nan"))


def test_fingerprints_tell_each_kind_of_value_apart():
    def batch(n):
        return {
            "half": torch.full((2, 2), n, dtype=torch.bfloat16).T,
            "sparse": (torch.eye(2) * n).to_sparse(),
            "array": np.array([n, "text"], dtype=object),
            "object": types.SimpleNamespace(names={str(n)}, empty=torch.empty(0)),
        }

    assert fingerprint(batch(1)) == fingerprint(batch(1))
    assert differing([fingerprint(batch(1))], [fingerprint(batch(2))]) == [
        "batch['array'][0]",
        "batch['half']",
        "batch['object'].names[0]",
        "batch['sparse']",
    ]
