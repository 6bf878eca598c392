"""The example plug-in, which `make test-all` installs."""

import pytest

from tests.support import ROOT, run_python


def test_the_whole_package_is_under_40_lines():
    files = [path for path in (ROOT / "examples/plugin").iterdir() if path.is_file()]
    assert 0 < sum(len(path.read_text().splitlines()) for path in files) < 40


@pytest.mark.full
def test_it_is_found_through_its_entry_point_and_conforms():
    run_python(
        """
        import sys

        import numpy as np

        import pinlane
        from pinlane.testing import check_accelerator
        from tests.support import locked_bytes

        assert "pinlane_example_plugin" not in sys.modules
        hooks = pinlane.current_accelerator()
        assert (hooks.name, type(hooks).__module__) == ("example", "pinlane_example_plugin")
        check_accelerator(hooks)
        array = pinlane.pin_memory(np.ones(1 << 17))
        assert pinlane.is_pinned(array) and locked_bytes() >= array.nbytes
        del array
        pinlane.empty_cache()
        assert locked_bytes() == 0
        """,
        env={"PINLANE_ACCELERATOR": "example"},
    )
