"""One packed file behind fsspec, read by concurrent fetches from a server on this machine."""

import pytest

from tests.support import run_python


@pytest.mark.full
def test_each_fetch_gets_its_own_bytes_from_one_remote_file():
    # In a process of its own, since fsspec's thread would stay in ours and spoil later forks.
    source = """
        import http.server, threading, time
        import fsspec, numpy as np, pinlane

        BLOB = np.arange(64, dtype=np.uint8).repeat(1024).tobytes()

        class Ranges(http.server.BaseHTTPRequestHandler):
            def log_message(self, *_):
                pass

            def do_HEAD(self):
                self.send_response(200)
                self.send_header("Content-Length", len(BLOB))
                self.end_headers()

            def do_GET(self):
                first, last = map(int, self.headers["Range"][6:].split("-"))
                body = BLOB[first : last + 1]
                self.send_response(206)
                self.send_header("Content-Range", f"bytes {first}-{last}/{len(BLOB)}")
                self.send_header("Content-Length", len(body))
                self.end_headers()
                self.wfile.write(body)

        http.server.ThreadingHTTPServer.request_queue_size = 64
        server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Ranges)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        URL = f"http://127.0.0.1:{server.server_port}/blob"

        class Packed:
            file = None

            def __len__(self):
                return 64

            def __getitem__(self, index):
                if self.file is None:
                    self.file = fsspec.open(URL, block_size=2048).open()
                self.file.seek(index * 1024)
                time.sleep(0.002)
                return self.file.read(1024)[-1]

        for workers in (2, 0):
            loader = pinlane.DataLoader(Packed(), None, num_workers=workers, concurrency=8)
            assert list(loader) == list(range(64))
    """
    run_python(source, env={"no_proxy": "127.0.0.1"})
