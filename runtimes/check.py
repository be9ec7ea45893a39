"""Runs each root as the server does, but in namespaces and against a Runtime API on the loopback."""

import base64
import json
import os
import queue
import subprocess
import tempfile
import threading
import time
import unittest
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any, ClassVar

HERE = Path(__file__).resolve().parent
EXAMPLES = HERE.parent / "examples"
PATIENCE = 300
# The inner namespace turns the outer one's root, who may mount, into Lambda's user.
ENTER = """
mount --bind "$1" "$1"; mount -o remount,bind,ro "$1"
mount --rbind /dev "$1/dev"; mount -t proc proc "$1/proc"; mount -t tmpfs tmpfs "$1/tmp"
mount --bind -r "$2/task" "$1/var/task"; mount --bind -r "$2/opt" "$1/opt"
root=$1; shift 2
exec unshare --map-user=993 --map-group=993 --root="$root" --wd=/var/task env -i "$@" /var/runtime/bootstrap
"""
ENVIRONMENT = {
    "PATH": "/var/lang/bin:/usr/local/bin:/usr/bin:/bin:/opt/bin",
    "LD_LIBRARY_PATH": "/var/lang/lib:/lib64:/usr/lib64:/var/runtime:/var/task:/var/task/lib:/opt/lib",
    "LAMBDA_TASK_ROOT": "/var/task",
    "LANG": "en_US.UTF-8",
    "TZ": ":UTC",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_ACCESS_KEY_ID": "dummy",
    "AWS_SECRET_ACCESS_KEY": "dummy",
    "AWS_EC2_METADATA_DISABLED": "true",
}


@dataclass
class Post:
    """What a runtime has sent."""

    route: str
    headers: dict[str, str]
    body: bytes = b""
    trailers: dict[str, str] = field(default_factory=dict)


class Api(ThreadingHTTPServer):
    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), Routes)
        self.events: queue.Queue[bytes | None] = queue.Queue()
        self.posts: queue.Queue[Post] = queue.Queue()
        self.chunks: queue.Queue[bytes] = queue.Queue()

    def send(self, event: object) -> None:
        self.events.put(json.dumps(event).encode())

    def receive(self) -> Post:
        return self.posts.get(timeout=PATIENCE)

    def call(self, event: object, route: str = "invocation/id/response") -> Any:
        self.send(event)
        post = self.receive()
        assert post.route == route, post
        return json.loads(post.body)


class Routes(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    server: Api

    def log_message(self, format: str, *args: object) -> None:
        """A failure shows the runtime's own output, which says more."""

    def handle(self) -> None:
        # Each test ends by killing its runtime.
        with suppress(ConnectionError):
            super().handle()

    def answer(self, status: int, body: bytes, headers: dict[str, str]) -> None:
        self.send_response(status)
        for name, value in {"Content-Length": str(len(body)), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self) -> None:
        event = self.server.events.get()
        if event is not None:
            headers = {
                "Content-Type": "application/json",
                "Lambda-Runtime-Aws-Request-Id": "id",
                "Lambda-Runtime-Deadline-Ms": str(int(time.time() + PATIENCE) * 1000),
                "Lambda-Runtime-Invoked-Function-Arn": "arn:aws:lambda:us-east-1:000000000000:function:f",
            }
            self.answer(200, event, headers)

    def do_POST(self) -> None:
        post = Post(self.path.removeprefix("/2018-06-01/runtime/"), dict(self.headers))
        if self.headers["Transfer-Encoding"] == "chunked":
            # A test may end its runtime in the middle of a stream.
            while size := int(self.rfile.readline() or b"0", 16):
                chunk = self.rfile.read(size + 2)[:-2]
                post.body += chunk
                self.server.chunks.put(chunk)
            while line := self.rfile.readline().decode().strip():
                name, _, value = line.partition(": ")
                post.trailers[name] = value
        else:
            post.body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.posts.put(post)
        self.answer(202, b"{}", {})


def build(name: str) -> Path:
    return Path(subprocess.check_output([HERE / "build", name], text=True).strip())


class Root(unittest.TestCase):
    name: ClassVar[str]
    archive: ClassVar[Path]
    root: ClassVar[str]

    @classmethod
    def setUpClass(cls) -> None:
        cls.archive = build(cls.name)
        cls.root = cls.enterClassContext(tempfile.TemporaryDirectory())
        subprocess.run(["tar", "-xf", cls.archive, "-C", cls.root], check=True)

    @contextmanager
    def running(self, handler: str, files: dict[str, str | bytes], **variables: str) -> Iterator[Api]:
        """The names of `files` start with `task/` or `opt/`."""
        with tempfile.TemporaryDirectory() as folder, Api() as api:
            for name in ["task", "opt"]:
                Path(folder, name).mkdir()
            for name, content in files.items():
                path = Path(folder, name)
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content.encode() if isinstance(content, str) else content)
                path.chmod(0o755)
            variables |= {"_HANDLER": handler, "AWS_LAMBDA_RUNTIME_API": f"127.0.0.1:{api.server_port}"}
            words = [f"{name}={value}" for name, value in (ENVIRONMENT | variables).items()]
            unshare = ["unshare", "--map-root-user", "--mount", "--pid", "--kill-child"]
            threading.Thread(target=api.serve_forever, args=[0.01]).start()
            with subprocess.Popen([*unshare, "sh", "-ec", ENTER, "sh", self.root, folder, *words]) as runtime:
                try:
                    yield api
                finally:
                    runtime.kill()
                    api.events.put(None)
                    api.shutdown()

    def assert_fails_to_start(self, handler: str, kind: str) -> None:
        with self.running(handler, {}) as api:
            post = api.receive()
            self.assertEqual((post.route, json.loads(post.body)["errorType"]), ("init/error", kind))

    def assert_runs_the_example(self, file: str) -> None:
        with self.running("app.handler", {f"task/{Path(file).name}": (EXAMPLES / file).read_text()}) as api:
            self.assertEqual(api.call({"name": "Zoë"}), {"greeting": "Hello, Zoë!", "request": "id"})
            self.assertIn("Error", api.call(None, "invocation/id/error")["errorType"])
            self.assertEqual(api.call({})["greeting"], "Hello, world!")


class Python(Root):
    name = "python3.13"

    def test_the_example(self) -> None:
        self.assert_runs_the_example("python/app.py")

    def test_a_missing_handler(self) -> None:
        self.assert_fails_to_start("none.handler", "Runtime.ImportModuleError")

    def test_libraries_layers_and_certificates(self) -> None:
        code = """
import bz2, ctypes, getpass, locale, lzma, os, socket, sqlite3, ssl, subprocess, sys, uuid, zoneinfo
import boto3, layer, versioned

def handler(event, context):
    loaded = [it for it in list(sys.modules.values()) if getattr(it, "__cached__", None)]
    return {
        "version": sys.version_info[:2],
        "user": [os.getuid(), getpass.getuser()],
        "signed": "Signature=" in boto3.client("s3").generate_presigned_url("list_buckets"),
        "has_authorities": ssl.create_default_context().cert_store_stats()["x509_ca"] > 100,
        "uncompiled": sorted(it.__name__ for it in loaded if not os.path.exists(it.__cached__)),
        "encoding": locale.getencoding(),
        "zone": zoneinfo.ZoneInfo("Europe/Paris").key,
        "localhost": socket.gethostbyname("localhost"),
        "child": subprocess.call(["python3", "-c", "import jmespath"]),
        "wrapped": open("/tmp/wrapped").read(),
    }
"""
        files: dict[str, str | bytes] = {
            "task/main.py": code,
            "opt/python/layer.py": "",
            "opt/python/lib/python3.13/site-packages/versioned.py": "",
            "opt/wrapper": '#!/bin/sh\necho -n "$1" >/tmp/wrapped; exec "$@"',
        }
        expected = {
            "version": [3, 13],
            "user": [993, "sbx_user1051"],
            "signed": True,
            "has_authorities": True,
            "uncompiled": ["layer", "main", "versioned"],
            "encoding": "UTF-8",
            "zone": "Europe/Paris",
            "localhost": "127.0.0.1",
            "child": 0,
            "wrapped": "/var/lang/bin/python3.13",
        }
        with self.running("main.handler", files, AWS_LAMBDA_EXEC_WRAPPER="/opt/wrapper") as api:
            self.assertEqual(api.call({}), expected)


class Node(Root):
    name = "nodejs22.x"
    layers: ClassVar[dict[str, str | bytes]] = {
        "opt/nodejs/node_modules/layer/index.js": "module.exports = 'any'",
        "opt/nodejs/node22/node_modules/versioned/index.js": "module.exports = '22'",
    }

    def test_the_example(self) -> None:
        self.assert_runs_the_example("nodejs/app.mjs")

    def test_a_missing_handler(self) -> None:
        self.assert_fails_to_start("none.handler", "Runtime.ImportModuleError")

    def test_commonjs_with_a_callback_and_a_large_event(self) -> None:
        code = "exports.handler = (it, _, done) => done(null, [it, require('layer'), require('versioned')])"
        with self.running("main.handler", {"task/main.js": code, **self.layers}) as api:
            event = "x" * 6_000_000
            self.assertTrue(api.call(event) == [event, "any", "22"])

    def test_a_module_with_layers_certificates_and_a_wrapper(self) -> None:
        code = """
import tls from "node:tls";
import layer from "layer";
import versioned from "versioned";
export const handler = async () => [
  process.versions.node.split(".")[0], layer, versioned, process.env.WRAPPED, (1234.5).toLocaleString("de"),
  ...["default", "system"].map((store) => tls.getCACertificates(store).length > 100),
];
"""
        files = {
            "task/main.js": code,
            "task/package.json": '{"type": "module"}',
            "opt/wrapper": '#!/bin/sh\nWRAPPED=$1 exec "$@"',
            **self.layers,
        }
        with self.running("main.handler", files, AWS_LAMBDA_EXEC_WRAPPER="/opt/wrapper") as api:
            self.assertEqual(api.call({}), ["22", "any", "22", "/var/lang/bin/node", "1.234,5", True, True])

    def test_the_example_streams_before_it_ends(self) -> None:
        with self.running("app.stream", {"task/app.mjs": (EXAMPLES / "nodejs/app.mjs").read_text()}) as api:
            api.send({"count": 2, "pause_ms": 0})
            post = api.receive()
            self.assertEqual((post.body, post.trailers), (b"2\n1\nLiftoff!\n", {}))
            self.assertEqual(post.headers["Lambda-Runtime-Function-Response-Mode"], "streaming")
            api.chunks = queue.Queue()
            api.send({"count": 1, "pause_ms": PATIENCE * 2000})
            self.assertEqual(api.chunks.get(timeout=PATIENCE), b"1\n")
            self.assertTrue(api.posts.empty())

    def test_a_stream_that_fails_ends_with_trailers(self) -> None:
        code = """
exports.handler = awslambda.streamifyResponse(async (_, response) => {
  response.write("so far");
  throw new RangeError("no further");
});
"""
        with self.running("main.handler", {"task/main.cjs": code}) as api:
            api.send({})
            post = api.receive()
            self.assertEqual(post.body, b"so far")
            self.assertEqual(post.trailers["Lambda-Runtime-Function-Error-Type"], "RangeError")
            error = json.loads(base64.b64decode(post.trailers["Lambda-Runtime-Function-Error-Body"]))
            self.assertEqual(error["errorMessage"], "no further")


class Provided(Root):
    name = "provided.al2023"
    script = """#!/bin/sh
set -euo pipefail
api=http://$AWS_LAMBDA_RUNTIME_API/2018-06-01/runtime/invocation
while headers=$(mktemp) && event=$(curl -sS -D "$headers" "$api/next"); do
    id=$(grep -Fi request-id "$headers" | tr -d '[:space:]' | cut -d: -f2)
    authorities=$(grep -c BEGIN /etc/pki/tls/certs/ca-bundle.crt)
    curl -sS -o /dev/null -d "[$event, \\"$0\\", $((authorities > 100)), $(./program)]" "$api/$id/response"
done
"""

    def test_a_script_and_a_dynamically_linked_program(self) -> None:
        source = b"#include <iostream>\nint main() { try { throw 42; } catch (int it) { std::cout << it; } }"
        with tempfile.TemporaryDirectory() as folder:
            subprocess.run(["g++", "-x", "c++", "-", "-o", f"{folder}/program"], input=source, check=True)
            program = Path(folder, "program").read_bytes()
        for file, path in [("task/bootstrap", "/var/task/bootstrap"), ("opt/bootstrap", "/opt/bootstrap")]:
            with self.running("", {file: self.script, "task/program": program}) as api:
                self.assertEqual(api.call("event"), ["event", path, 1, 42])

    def test_a_missing_bootstrap(self) -> None:
        self.assert_fails_to_start("", "Runtime.InvalidEntrypoint")

    def test_it_is_not_built_again(self) -> None:
        before = os.stat(self.archive)
        self.assertEqual(os.stat(build(self.name)).st_mtime_ns, before.st_mtime_ns)


if __name__ == "__main__":
    unittest.main()
