"""Reference counts, which decide whether a buffer may be overwritten or unpinned."""

from pinlane.system.references import references_outside
from tests.support import ROOT


def test_every_kind_of_holder_counts_once():
    box = [object()]
    assert references_outside(box) == 0
    local = box[0]
    assert references_outside(box) == 1
    holders = {"item": local}, [local]
    assert references_outside(box) == 3
    del local, holders
    assert references_outside(box) == 0


def test_no_other_module_interprets_a_raw_count():
    """What `sys.getrefcount` says of a local variable changed in Python 3.14."""
    users = [
        path.name for path in (ROOT / "src").rglob("*.py") if "getrefcount" in path.read_text()
    ]
    assert users == ["references.py"]
