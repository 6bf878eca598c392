import errno
import os
import select
import socket
import sys
import threading

import pytest

from pinlane.processes.channel import ParentEnd, WorkerEnd
from tests.support import run_python


def test_parent_never_blocks_and_messages_keep_their_descriptors(tmp_path):
    ours, theirs = socket.socketpair()
    received = []

    def work():
        worker = WorkerEnd(theirs)
        for _ in range(3):
            message = worker.receive()
            with os.fdopen(worker.descriptor()) as file:
                received.append((len(message), file.read()))

    with ours, theirs:
        parent, files = ParentEnd(ours), []
        for size in (3_000_000, 1, 500_000):
            (tmp_path / str(size)).write_text(str(size))
            files.append(os.open(tmp_path / str(size), os.O_RDONLY))
            parent.send(bytes(size), files[-1])
        assert parent.outbox
        thread = threading.Thread(target=work)
        thread.start()
        while thread.is_alive():
            parent.flush()
    for file in files:
        os.close(file)
    assert received == [(size, str(size)) for size in (3_000_000, 1, 500_000)]


def test_half_a_message_is_never_delivered():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        parent = ParentEnd(ours)
        WorkerEnd(theirs).send(b"whole")
        theirs.sendall((100).to_bytes(8, "little") + b"half")
        theirs.close()
        assert parent.receive() == [b"whole"]
        assert parent.receive() == []
        assert parent.closed_by_peer


def test_worker_knows_of_a_message_that_polling_would_miss():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        parent, worker = ParentEnd(ours), WorkerEnd(theirs)
        parent.send(b"one")
        parent.send(b"two")
        assert select.select([worker], [], [], 0)[0]
        assert (worker.has_message(), worker.receive()) == (False, b"one")
        assert not select.select([worker], [], [], 0)[0]
        assert (worker.has_message(), worker.receive()) == (True, b"two")


def test_received_descriptor_never_takes_a_standard_number():
    run_python("""
        import os, socket
        from pinlane.processes.channel import ParentEnd, WorkerEnd
        ours, theirs = socket.socketpair()
        parent, worker = ParentEnd(ours), WorkerEnd(theirs)
        parent.send(b"", 1)
        os.close(0)
        worker.receive()
        assert worker.descriptor() > 2
    """)


class FakeMacSocket(socket.socket):
    """A real socket that fails with `code`, while that is set, as macOS does."""

    code = None

    def __getattribute__(self, name):
        if name in ("sendmsg", "sendall", "recv", "recvmsg") and self.code:
            raise OSError(self.code, os.strerror(self.code))
        return super().__getattribute__(name)


def test_macos_errors_mean_a_full_queue_or_a_closed_peer():
    ours, theirs = (FakeMacSocket(fileno=end.detach()) for end in socket.socketpair())
    with ours, theirs:
        parent, worker = ParentEnd(ours), WorkerEnd(theirs)
        ours.code = errno.EMSGSIZE
        parent.send(b"kept", 1)
        ours.code = None
        parent.flush()
        assert worker.receive() == b"kept"
        os.close(worker.descriptor())
        ours.code = theirs.code = errno.ENOTCONN
        parent.send(b"lost")
        assert (parent.receive(), parent.closed_by_peer, len(parent.outbox)) == ([], True, 0)
        for call in (worker.receive, lambda: worker.send(b"")):
            with pytest.raises(EOFError):
                call()


def test_small_buffers_are_enlarged_on_macos(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 8192)
        parent = ParentEnd(ours)
        parent.send(bytes(100_000))
        assert not parent.outbox
