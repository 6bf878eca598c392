"""The checks for Windows, on a Python whose POSIX modules have been taken away."""

from tests.support import run_python


def test_the_loader_and_pinning_work_without_posix():
    result = run_python("""
        import os, select, signal, socket, sys
        import numpy, psutil, pytest, torch

        sys.modules["fcntl"] = sys.modules["resource"] = None
        with pytest.MonkeyPatch.context() as importing:  # torch's workers need them back
            for module, names in {
                os: "register_at_fork uname pread pwrite sched_getaffinity WNOHANG",
                select: "poll POLLIN",
                signal: "SIGBUS SIGKILL SIGURG SIGCHLD pthread_sigmask",
                socket: "AF_UNIX CMSG_SPACE SCM_RIGHTS",
            }.items():
                for name in names.split():
                    importing.delattr(module, name)
            from tests.loader import on_windows
            on_windows.pinlane.DataLoader
        on_windows.main()
    """)
    assert result.stdout.count("passed") >= 6
