"""Length-prefixed messages over a socket pair. A message may carry one descriptor."""

import array
import contextlib
import errno
import fcntl
import io
import os
import socket
import struct
import sys
import time
from collections import deque

_HEADER = struct.Struct("<Q")
_READ_BYTES = 1 << 16
_RETRY_SECONDS = 0.002
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)
_DESCRIPTORS_LOST = int(socket.MSG_CTRUNC)  # `&` with an enum is three Python calls
_DESCRIPTOR_SPACE = socket.CMSG_SPACE(64)
_BUFFER_BYTES = 1 << 18  # about Linux's default; macOS gives a local socket 8 KiB


def _enlarge_buffers(sock: socket.socket) -> None:
    if sys.platform == "darwin":
        for option in (socket.SO_SNDBUF, socket.SO_RCVBUF):
            with contextlib.suppress(OSError):  # the peer has gone, and reading will say so
                sock.setsockopt(socket.SOL_SOCKET, option, _BUFFER_BYTES)


def _peer_has_closed(error: OSError) -> bool:
    return isinstance(error, ConnectionError) or error.errno == errno.ENOTCONN  # the latter: macOS


def _split(buffer: bytearray) -> list[bytearray]:
    """Remove the whole messages from the front. Half a message is never passed on."""
    messages = []
    at = 0
    while len(buffer) - at >= _HEADER.size:
        end = at + _HEADER.size + _HEADER.unpack_from(buffer, at)[0]
        if end > len(buffer):
            break
        messages.append(buffer[at + _HEADER.size : end])
        at = end
    del buffer[:at]
    return messages


class ParentEnd:
    """The trainer's end of a channel.

    It never blocks: a trainer stuck sending to a worker that is stuck sending is a deadlock.
    """

    def __init__(self, sock: socket.socket) -> None:
        _enlarge_buffers(sock)
        sock.setblocking(False)
        self.socket = sock
        self.closed_by_peer = False
        self.outbox: deque[tuple[bytes | memoryview, int | None]] = deque()
        self._inbox = bytearray()

    def send(self, message: bytes, descriptor: int | None = None) -> bool:
        """Send as much as the socket takes now. Returns False if some is left for `flush`."""
        data = _HEADER.pack(len(message)) + message
        if descriptor is None and not self.outbox:  # a short cut for nearly all messages
            try:
                sent = self.socket.send(data, _NO_SIGPIPE)
            except OSError:
                sent = 0  # `flush` tries again, and knows what the errors mean
            if sent == len(data):
                return True
            data = data[sent:]
        self.outbox.append((data, descriptor))
        if len(self.outbox) == 1:
            self.flush()
        return not self.outbox

    def flush(self) -> None:
        """Send as much of the outbox as the socket takes now."""
        while self.outbox:
            data, descriptor = self.outbox[0]
            rights = []
            if descriptor is not None:
                rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", descriptor))]
            try:
                sent = self.socket.sendmsg([data], rights, _NO_SIGPIPE)
            except BlockingIOError:
                return
            except OSError as error:
                if _peer_has_closed(error):  # reading will find out why
                    self.outbox.clear()
                elif error.errno == errno.ETOOMANYREFS:
                    # Linux limits the descriptors that all of a user's processes have on their way.
                    # No event says when there is room again.
                    time.sleep(_RETRY_SECONDS)
                elif error.errno != errno.EMSGSIZE:  # macOS: no room yet for the descriptor
                    raise
                return
            if sent == len(data):
                self.outbox.popleft()
            else:
                self.outbox[0] = (memoryview(data)[sent:], None)

    def receive(self) -> list[bytearray]:
        """The whole messages that have arrived."""
        while True:
            try:
                data = self.socket.recv(_READ_BYTES)
            except BlockingIOError:
                break
            except OSError as error:
                if not _peer_has_closed(error):
                    raise
                data = b""
            self.closed_by_peer = not data
            self._inbox += data
            if len(data) < _READ_BYTES:
                break
        return _split(self._inbox)


class WorkerEnd:
    """A worker's end of a channel.

    It blocks, and raises EOFError once the trainer has closed its end.
    """

    def __init__(self, sock: socket.socket) -> None:
        _enlarge_buffers(sock)
        sock.setblocking(True)
        self._socket = sock
        self._inbox = bytearray()
        self._messages: deque[bytearray] = deque()
        self._descriptors: deque[int] = deque()

    def fileno(self) -> int:
        """For polling. Ask `has_message` first: a buffered message does not make it readable."""
        return self._socket.fileno()

    def has_message(self) -> bool:
        """Whether `receive` would return at once, from its buffer."""
        return bool(self._messages)

    def send(self, message: bytes) -> None:
        try:
            self._socket.sendall(_HEADER.pack(len(message)) + message, _NO_SIGPIPE)
        except OSError as error:
            if _peer_has_closed(error):
                raise EOFError from error
            raise

    def receive(self) -> bytearray:
        while not self._messages:
            try:
                data, ancillary, flags, _ = self._socket.recvmsg(_READ_BYTES, _DESCRIPTOR_SPACE)
            except OSError as error:
                if _peer_has_closed(error):
                    raise EOFError from error
                raise
            if flags & _DESCRIPTORS_LOST:
                raise OSError("The worker has too many open files. Raise `ulimit -n`.")
            if not data:
                raise EOFError
            for _, _, descriptors in ancillary:
                self._descriptors.extend(map(_adopt, array.array("i", descriptors)))
            self._inbox += data
            self._messages.extend(_split(self._inbox))
        return self._messages.popleft()

    def descriptor(self) -> int:
        """The descriptor that came with the last message. The caller closes it."""
        return self._descriptors.popleft()


def _adopt(descriptor: int) -> int:
    """Keep a received descriptor from subprocesses, and off the standard streams' numbers."""
    if descriptor > 2:
        os.set_inheritable(descriptor, False)
        return descriptor
    with io.FileIO(descriptor):  # the dataset has closed a standard stream
        return fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, 3)
