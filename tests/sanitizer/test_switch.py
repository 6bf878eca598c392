import numpy as np
import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

import pinlane
from pinlane.transfers import in_flight
from tests.backends.rigs.choice import rerun
from tests.support import run_python

ON = {"PINLANE_SANITIZE": "1", "PINLANE_ACCELERATOR": "sim"}


def race():
    source = pinlane.pin_memory(torch.ones(8))
    pinlane.to_device(source)
    source.zero_()


def installed():
    modes = torch._C._len_torch_dispatch_stack(), torch._C._len_torch_function_stack()
    return *modes, in_flight.watcher is not None


def test_nothing_stays_installed_even_after_a_race(sim):
    with pytest.raises(pinlane.RaceError), pinlane.sanitize():
        race()
    assert installed() == (0, 0, False)
    race()


def test_scopes_nest_and_can_switch_it_off(sim):
    with pinlane.sanitize():
        with pinlane.sanitize():
            assert installed() == (1, 1, True)
        with pinlane.sanitize(enabled=False):
            race()
        with pytest.raises(pinlane.RaceError):
            race()


def test_compiled_functions_are_watched_and_compile_again_afterwards(sim):
    graphs, source = [], pinlane.pin_memory(torch.ones(8))

    @torch.compile(fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    def double(tensor):
        return tensor.mul_(2)

    with pinlane.sanitize():
        pinlane.to_device(source)
        with pytest.raises(pinlane.RaceError):
            double(source)
    double(torch.ones(8))
    assert len(graphs) == 1


def test_it_sees_through_wrapper_subclasses(sim):
    source = pinlane.pin_memory(torch.ones(8))
    both = TwoTensor(torch.ones(8), source)
    with pinlane.sanitize():
        pinlane.to_device(source)
        assert type(both + 1) is TwoTensor
        with pytest.raises(pinlane.RaceError):
            both.zero_()


def test_other_kinds_of_tensor_pass_while_a_copy_is_watched(sim):
    with pinlane.sanitize():
        pinlane.to_device(pinlane.pin_memory(torch.ones(8)))
        assert torch.eye(2).to_sparse().mul_(2).to_dense().sum() == 4
        assert torch.ones(2).to("meta", non_blocking=True).add_(1).is_meta
        assert torch.vmap(torch.func.grad(torch.sum))(torch.ones(2, 3)).sum() == 6
        ragged = torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], layout=torch.jagged)
        assert (ragged * 2).values().sum() == 10
        assert repr(torch.empty(0)) == "tensor([])"


def test_a_race_is_not_raised_from_inside_the_allocator(sim):
    source = pinlane.pin_memory(np.ones(8))
    with pinlane.sanitize():
        pinlane.to_device(source)
        source[:] = 0
        pinlane.empty_cache()
        with pytest.raises(pinlane.RaceError):
            pinlane.synchronize()


def test_it_works_at_the_memory_limit(sim):
    source = pinlane.pin_memory(np.ones(1 << 18))
    pinlane.set_memory_limit(source.nbytes)
    with pinlane.sanitize():
        pinlane.to_device(source)
        source[0] = 0
        with pytest.raises(pinlane.RaceError):
            pinlane.wait(source)


@pytest.mark.full
def test_the_variable_loads_no_torch_yet_watches_it_and_is_silent_at_exit():
    result = run_python(
        """
        import sys, numpy as np, pinlane
        array = pinlane.pin_memory(np.ones(8))
        pinlane.to_device(array)
        assert "torch" not in sys.modules
        import torch
        try:
            torch.from_numpy(array).zero_()
        except pinlane.RaceError:
            print("caught")
        array[:] = 0  # a race that nothing is left to report
        """,
        env=ON,
    )
    assert (result.stdout, result.stderr) == ("caught\n", "")


@pytest.mark.full
def test_the_variable_raises_no_alarm_in_a_program_with_workers():
    result = run_python(
        """
        import pinlane
        loader = pinlane.DataLoader(range(64), 8, num_workers=2, device="sim")
        print(sum(int(pinlane.to_host(batch).sum()) for batch in loader))
        """,
        env=ON,
    )
    assert (result.stdout, result.stderr) == ("2016\n", "")


def test_a_nonsense_value_is_named():
    assert (
        "PINLANE_SANITIZE must be"
        in run_python("import pinlane", env={"PINLANE_SANITIZE": "x"}).stderr
    )


@pytest.mark.full
def test_on_real_sycl():
    rerun("xpu", "tests/sanitizer/test_races.py")


@pytest.mark.full
def test_on_a_fake_device_with_torchs_own_streams():
    rerun("lazydev", "tests/sanitizer/test_races.py", "tests/sanitizer/on_lazydev.py")
