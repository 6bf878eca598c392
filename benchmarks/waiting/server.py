"""An HTTP server on the loopback interface that answers slowly, like an object store."""

import contextlib
import multiprocessing
import time
from collections.abc import Iterator
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from benchmarks.waiting.datasets import jpeg


class _Handler(BaseHTTPRequestHandler):
    """Answers `GET /NUMBER/SECONDS` with that JPEG, after that time."""

    protocol_version = "HTTP/1.1"  # keeps connections open
    disable_nagle_algorithm = True
    wbufsize = 1 << 16  # one packet for the headers and the body

    def do_GET(self) -> None:
        _, number, seconds = self.path.split("/")
        time.sleep(float(seconds))
        body = jpeg(int(number))
        self.send_response_only(HTTPStatus.OK)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


class _Server(ThreadingHTTPServer):
    request_queue_size = 256  # all fetchers connect at once

    def handle_error(self, request: object, client_address: object) -> None:
        """Stay quiet: a trial ends by killing its fetchers, and they report any other failure."""


@contextlib.contextmanager
def serve() -> Iterator[int]:
    """Run the server in a process of its own, so that it shares nobody's GIL. Yields its port."""
    with _Server(("127.0.0.1", 0), _Handler) as server:
        process = multiprocessing.get_context("fork").Process(target=server.serve_forever)
        process.start()
        try:
            yield server.server_port
        finally:
            process.kill()
            process.join()
