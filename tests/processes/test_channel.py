import os
import socket
import threading

from pinlane.processes.channel import ParentEnd, WorkerEnd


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
