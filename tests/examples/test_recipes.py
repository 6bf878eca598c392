"""The manual's recipe for object storage, with a server on this machine in the bucket's place."""

import http.server
import threading

import numpy as np
import pytest

from tests.support import example_with, run_python

COUNT = 1024
SIZE = 4096
CONTENT = (np.arange(COUNT) % 251).astype(np.uint8).repeat(SIZE)


class Ranges(http.server.BaseHTTPRequestHandler):
    """Serves one file, in which every byte of a record is that record's number modulo 251."""

    def do_HEAD(self):
        self.send_response(200)
        self.send_header("Content-Length", str(COUNT * SIZE))
        self.end_headers()

    def do_GET(self):
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        body = CONTENT[first : last + 1].tobytes()
        self.send_response(206)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 256  # all of the recipe's threads may connect at once


@pytest.mark.full
def test_object_storage():
    recipe = example_with("waiting.md", "fsspec.open")
    bucket = "s3://my-bucket/train.bin"
    assert bucket in recipe
    with Server(("127.0.0.1", 0), Ranges) as server:
        thread = threading.Thread(target=server.serve_forever)
        thread.start()
        try:
            recipe = recipe.replace(bucket, f"http://127.0.0.1:{server.server_port}/train.bin")
            printed = run_python(
                recipe.replace("...", "print(*batch[:, -1].tolist())"), timeout=280
            )
        finally:
            server.shutdown()
            thread.join()
    assert list(map(int, printed.stdout.split())) == [number % 251 for number in range(COUNT)]
