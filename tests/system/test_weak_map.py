"""The table that is keyed by identity."""

from pinlane.system.weak_map import WeakIdentityMap


class Unhashable(list):
    pass


def test_equal_keys_have_entries_of_their_own_that_end_with_them():
    table = WeakIdentityMap()
    first = Unhashable()
    second = Unhashable()
    table.add(first, "replaced")
    table.add(first, 1)
    assert table.get(second) is None
    assert table.get_or_add(second, lambda: 2) == table.get_or_add(second, lambda: 3) == 2
    assert table.values() == [1, 2]
    del first
    assert table.values() == [2]
