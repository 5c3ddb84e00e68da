"""boto3 against a small store on loopback, for what happens only over https."""

import json
import os
import ssl
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from infra.errors import Fault, UserError
from infra.storage import s3
from infra.storage.s3 import S3Path

FILE = S3Path("bucket", "file")


class Store(BaseHTTPRequestHandler):
    """Like several real ones, it rejects checksums that come as trailers."""

    protocol_version = "HTTP/1.1"

    def do_PUT(self):
        is_chunked = "aws-chunked" in self.headers.get("Content-Encoding", "")
        if not is_chunked:
            self.server.content = self.rfile.read(int(self.headers["Content-Length"]))
        self.answer(400 if is_chunked else 200, 0)

    def handle_expect_100(self):
        if "aws-chunked" not in self.headers.get("Content-Encoding", ""):
            super().handle_expect_100()
        return True

    def do_GET(self):
        self.answer(200, len(self.server.content))
        self.wfile.write(self.server.content[:2])
        if self.server.garbled:
            self.server.garbled -= 1
            os.write(self.connection.fileno(), b"\x17\x03\x03\x00\x20" + bytes(32))  # a record that will not decrypt
        else:
            self.wfile.write(self.server.content[2:])

    def answer(self, status, length):
        self.send_response(status)
        self.send_header("Content-Length", str(length))
        self.send_header("Connection", "close")
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def store(monkeypatch):
    key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-keyout", "key.pem"]
    names = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run(["openssl", "req", "-x509", *key, *names, "-out", "cert.pem"], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain("cert.pem", "key.pem")
    server = ThreadingHTTPServer(("127.0.0.1", 0), Store)
    server.socket, server.content, server.garbled = context.wrap_socket(server.socket, server_side=True), b"stored", 0
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    for name in [name for name in os.environ if name.startswith("AWS_") and name != "AWS_EC2_METADATA_DISABLED"]:
        monkeypatch.delenv(name)
    own = {"ENDPOINT_URL": f"https://127.0.0.1:{server.server_port}", "CA_BUNDLE": "cert.pem", "CONFIG_FILE": "config"}
    own |= {"SHARED_CREDENTIALS_FILE": "none", "ACCESS_KEY_ID": "key", "SECRET_ACCESS_KEY": "secret"}
    for name, value in own.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    monkeypatch.setattr(s3, "_retries_outages", threading.Event())
    monkeypatch.setattr(s3, "OUTAGE_WAITS_SECONDS", (0, 0))
    s3._client.cache_clear()
    yield server
    s3._client.cache_clear()
    server.shutdown()
    server.server_close()


def test_another_store_gets_no_trailing_checksums_unless_the_user_wants_them(store, monkeypatch):
    FILE.write_bytes(b"written")
    assert store.content == b"written"
    Path("local").write_bytes(b"uploaded")
    FILE.upload(Path("local"))
    assert store.content == b"uploaded"
    s3._client.cache_clear()
    monkeypatch.setenv("AWS_REQUEST_CHECKSUM_CALCULATION", "when_supported")
    with pytest.raises((UserError, Fault)):
        FILE.write_bytes(b"with a trailer")


def test_aws_itself_keeps_its_checksums(monkeypatch):
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    assert s3._client().meta.config.request_checksum_calculation == "when_supported"  # no request is made


def test_a_tls_error_in_mid_body_is_tried_again(store):
    s3.wait_out_outages()
    store.garbled = 2
    assert FILE.read_bytes() == b"stored"
    store.garbled = 3
    with pytest.raises(Fault, match="Could not reach"):
        FILE.read_bytes()


def test_expired_credentials_are_a_sentence_and_are_asked_for_again(monkeypatch):
    def issue(year):
        keys = {"Version": 1, "AccessKeyId": "a", "SecretAccessKey": "b", "Expiration": f"{year}-01-01T00:00:00Z"}
        Path("keys.json").write_text(json.dumps(keys))

    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    Path("config").write_text(f"[default]\ncredential_process = {sys.executable} -m json.tool keys.json\n")
    issue(2001)
    with pytest.raises(Fault, match="still expired"):
        FILE.read_bytes()
    s3.wait_out_outages()
    monkeypatch.setattr("time.sleep", lambda _: issue(2999))
    assert FILE.read_bytes() == b"stored"
