"""Length-prefixed messages over a socket pair. A message may carry one descriptor."""

import array
import os
import socket
import struct
from collections import deque

_HEADER = struct.Struct("<Q")
_READ_BYTES = 1 << 16
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)
_DESCRIPTOR_SPACE = socket.CMSG_SPACE(64)


def _split(buffer: bytearray) -> list[bytearray]:
    """Remove the whole messages from the front. Half a message is never passed on."""
    messages, at = [], 0
    while len(buffer) - at >= _HEADER.size:
        end = at + _HEADER.size + _HEADER.unpack_from(buffer, at)[0]
        if end > len(buffer):
            break
        messages.append(buffer[at + _HEADER.size : end])
        at = end
    del buffer[:at]
    return messages


class ParentEnd:
    """Never blocks: a parent stuck sending to a worker that is stuck sending is a deadlock."""

    def __init__(self, sock: socket.socket) -> None:
        sock.setblocking(False)
        self.socket = sock
        self.closed_by_peer = False
        self.outbox: deque[tuple[bytes | memoryview, int | None]] = deque()
        self._inbox = bytearray()

    def send(self, message: bytes, descriptor: int | None = None) -> None:
        self.outbox.append((_HEADER.pack(len(message)) + message, descriptor))
        self.flush()

    def flush(self) -> None:
        while self.outbox:
            data, descriptor = self.outbox[0]
            rights = []
            if descriptor is not None:
                rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", descriptor))]
            try:
                sent = self.socket.sendmsg([data], rights, _NO_SIGPIPE)
            except BlockingIOError:
                return
            except ConnectionError:  # reading will find out why
                self.outbox.clear()
                return
            if sent == len(data):
                self.outbox.popleft()
            else:
                self.outbox[0] = (memoryview(data)[sent:], None)

    def receive(self) -> list[bytearray]:
        while True:
            try:
                data = self.socket.recv(_READ_BYTES)
            except BlockingIOError:
                break
            except ConnectionError:
                data = b""
            self.closed_by_peer = not data
            self._inbox += data
            if len(data) < _READ_BYTES:
                break
        return _split(self._inbox)


class WorkerEnd:
    """Blocks. Raises EOFError or ConnectionError once the parent has closed its end."""

    def __init__(self, sock: socket.socket) -> None:
        sock.setblocking(True)
        self._socket = sock
        self._inbox = bytearray()
        self._messages: deque[bytearray] = deque()
        self._descriptors: deque[int] = deque()

    def send(self, message: bytes) -> None:
        self._socket.sendall(_HEADER.pack(len(message)) + message, _NO_SIGPIPE)

    def receive(self) -> bytearray:
        while not self._messages:
            data, ancillary, flags, _ = self._socket.recvmsg(_READ_BYTES, _DESCRIPTOR_SPACE)
            if flags & socket.MSG_CTRUNC:
                raise OSError("The worker has too many open files. Raise `ulimit -n`.")
            if not data:
                raise EOFError
            for _, _, descriptors in ancillary:
                self._descriptors.extend(array.array("i", descriptors))
            self._inbox += data
            self._messages.extend(_split(self._inbox))
        return self._messages.popleft()

    def descriptor(self) -> int:
        """The descriptor that came with the last message. The caller closes it."""
        descriptor = self._descriptors.popleft()
        os.set_inheritable(descriptor, False)
        return descriptor
