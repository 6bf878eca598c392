"""File descriptors: how many are left, and keeping ours off stdin, stdout and stderr."""

import os

import psutil

from pinlane.system import installed

if installed.POSIX:
    import resource


def reserve_standard() -> None:
    """Open the null device on any of descriptors 0 to 2 that is closed. Call before opening one.

    A new descriptor takes the lowest free number. In a daemon that has closed its standard
    streams, a native library's warning would otherwise be written into a socket or a batch.
    """
    for number in range(3):
        try:
            os.fstat(number)
        except OSError:
            opened = os.open(os.devnull, os.O_RDWR)
            if opened > 2:  # another thread took the number first
                os.close(opened)
            else:
                os.set_inheritable(opened, True)


def spare() -> int:
    """Return how many more file descriptors this process may open."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return (2**20 if limit == resource.RLIM_INFINITY else limit) - psutil.Process().num_fds()
