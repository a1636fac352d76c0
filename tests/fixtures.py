"""The fixtures that tests share: stores, small trained runs and a server. pytest loads this as a plugin."""

import hashlib
import http.server
import itertools
import os
import re
import resource
import threading
import urllib.parse
from collections import Counter
from pathlib import Path

import pytest
import torch

import evaluate
import train
from data import Store
from tests.helpers import (
    COMMIT,
    CPU,
    HERE,
    TINY,
    run,
    weather,
    wet_weather,
    write_files,
)
from workflow import conversion


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="session")
def flops_counted_once():
    """Each scoring counts its models' work, which takes longer than the rest of a tiny one. Many share a design."""
    count, known = evaluate.pass_flops, {}

    def remembered(net):
        key = net.design, net.grid.shape, len(net.channels), len(net.statics)
        return known[key] if key in known else known.setdefault(key, count(net))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(evaluate, "pass_flops", remembered)
        yield


@pytest.fixture(scope="session")
def store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("waves")
    run(conversion, write_files(weather(120), folder / "files"), "--out", folder / "store")
    return Store(folder / "store")


@pytest.fixture(scope="session")
def trained(store):
    run(
        train,
        TINY,
        CPU,
        "--steps 40 --depths 1 4 1 --recipe tuned --data",
        store.path,
        "--out",
        store.path.parent / "otter",
    )
    return store.path.parent / "otter"


@pytest.fixture(scope="session")
def trained_fuxi(store):
    run(train, TINY, CPU, "--steps 8 --arch fuxi --depths 8 --data", store.path, "--out", store.path.parent / "fuxi")
    return store.path.parent / "fuxi"


@pytest.fixture(scope="session")
def ensemble(trained):
    run(train, CPU, "--ensemble 2 --steps 4 --init-from", trained, "--out", trained.parent / "ensemble")
    return trained.parent / "ensemble"


@pytest.fixture(scope="session")
def wet(tmp_path_factory):
    """A folder with the `store` of `wet_weather`, and a `run` on it."""
    folder = tmp_path_factory.mktemp("wet")
    files = write_files(wet_weather(), folder / "files")
    run(conversion, files, "--vars z t2m msl tp sst lsm --out", folder / "store")
    flags = "--recipe tuned --steps 60 --lr 1e-2 --loss-weights tp=1 --data", folder / "store"
    run(train, TINY, CPU, *flags, "--out", folder / "run")
    return folder


@pytest.fixture
def real():
    if not os.environ.get("OTTER_TEST_DATA"):
        pytest.skip("needs real ERA5: OTTER_TEST_DATA is not set")
    return HERE / os.environ["OTTER_TEST_DATA"]


@pytest.fixture(scope="session")
def base_run(store):
    run(train, TINY, CPU, "--steps 3 --data", store.path, "--out", store.path.parent / "base")
    return store.path.parent / "base"


@pytest.fixture
def disk_limit():
    """A function that makes writes fail beyond a file size, as they do on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    yield lambda size: resource.setrlimit(resource.RLIMIT_FSIZE, (size or before[0], before[1]))
    resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.fixture
def serve(monkeypatch):
    """A function that serves a folder on loopback, with byte ranges.

    The server's `faults` maps a path's key to what its next requests get: a status, "cut" or "stall".
    Its `every` makes one request in so many get a 503, and without `ranges` it sends whole files.
    """
    servers = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            path = urllib.parse.unquote(self.path.partition("?")[0])[1:]
            key, file, faults = self.server.key(path), self.server.folder / path, self.server.faults
            self.server.requests[key] += self.command == "GET"
            fault = faults[key].pop(0) if faults.get(key) and self.command == "GET" else None
            if self.server.every and next(self.server.count) % self.server.every == 0:
                fault = 503
            if fault == "stall":
                return self.server.closing.wait(20)
            if isinstance(fault, int) or not file.is_file():
                return self.send_error(fault or 404)
            body = file.read_bytes()
            headers = {"ETag": hashlib.sha1(body).hexdigest(), "X-Repo-Commit": COMMIT, "Accept-Ranges": "bytes"}
            asked = self.headers.get("Range", "") if self.server.ranges else ""
            if match := re.match(r"bytes=(\d+)-(\d*)", asked):  # only the first, as S3 has it
                first, last = int(match[1]), min(int(match[2] or len(body)), len(body) - 1)
                headers["Content-Range"], body = f"bytes {first}-{last}/{len(body)}", body[first : last + 1]
            self.send_response(206 if match else 200)
            for name, value in (headers | {"Content-Length": len(body), "Content-Type": "application/grib"}).items():
                self.send_header(name, str(value))
            self.end_headers()
            if self.command == "GET":
                self.server.sent += len(body)
                self.wfile.write(body[: len(body) // 2] if fault else body)

        do_HEAD = do_GET

        def end_headers(self):
            if self.server.retry_after:
                self.send_header("Retry-After", self.server.retry_after)
            super().end_headers()

        def log_message(self, *_):
            pass

    def start(folder, key=lambda path: path):
        http.server.ThreadingHTTPServer.request_queue_size = 128
        servers.append(server := http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        vars(server).update(folder=Path(folder).resolve(), key=key, faults={}, requests=Counter(), sent=0)
        server.retry_after = None
        vars(server).update(every=0, count=itertools.count(1), ranges=True, closing=threading.Event())
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        return server

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("support.errors.PAUSES", (0, 0, 0))
    yield start
    for server in servers:
        server.closing.set()
        server.shutdown()
        server.server_close()
