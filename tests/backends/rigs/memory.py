import numpy as np


def bytes_of(array):
    """The address of a contiguous tensor or array, and a NumPy view of it."""
    view = array if isinstance(array, np.ndarray) else array.numpy()
    assert view.flags.c_contiguous
    return view.ctypes.data, view
