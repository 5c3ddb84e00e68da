"""`s3://bucket/key`, with the part of `pathlib.Path` that stages use. This is the only module that imports boto3.

Credentials, the endpoint, short retries, paging and multipart transfers are all boto3's own. fsspec reaches S3 only
through s3fs, which replaces boto3 with aiobotocore.
"""

import errno
import io
import os
import re
import threading
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache
from itertools import takewhile
from pathlib import Path, PurePosixPath
from typing import Any, Literal, NamedTuple
from urllib.parse import urlsplit

from infra.errors import Fault, UserError, retry

OUTAGE_WAITS_SECONDS = (1, 2, 4, 8, 15, 30, 60, 60)
"""boto3 gives up within seconds, and does not retry a body that is cut short. These outlast a restart of the store."""

_CHECKSUMS = "request_checksum_calculation"
_READ_BYTES = 8 * 2**20
_creating_client = threading.Lock()
_retries_outages = threading.Event()
listable: dict[str, "S3Path"] = {}
"""This holds a folder of each bucket in use that this process may list. A role is often limited to a prefix."""


def wait_out_outages() -> None:
    """Retry through outages from now on. Until the store has answered once, a wrong address is the likelier cause."""
    _retries_outages.set()


class Status(NamedTuple):
    st_size: int
    st_mtime_ns: int
    st_ctime_ns: int
    st_ino: int
    """This is a hash of the ETag, which tells apart two objects that were written in the same second."""


@dataclass(frozen=True, order=True)
class S3Path:
    bucket: str
    key: str = ""

    @classmethod
    def parse(cls, url: str) -> "S3Path":
        bucket, _, key = url[len("s3://") :].partition("/")
        if not bucket:
            raise ValueError("it names no bucket, as s3://bucket/folder does")
        return cls(bucket, "/".join(part for part in key.split("/") if part))

    def __str__(self) -> str:
        return f"s3://{self.bucket}/{self.key}".removesuffix("/")

    def __truediv__(self, name: str) -> "S3Path":
        return S3Path(self.bucket, self._prefix + name)

    @property
    def name(self) -> str:
        return self.key.rpartition("/")[2] or self.bucket

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.key).suffix

    @property
    def parent(self) -> "S3Path":
        return S3Path(self.bucket, self.key.rpartition("/")[0])

    def with_name(self, name: str) -> "S3Path":
        return self.parent / name

    def resolve(self) -> "S3Path":
        return self

    absolute = resolve

    def stat(self) -> Status:
        head = self._on_object("head_object")
        return _status(head["ContentLength"], head)

    def is_file(self) -> bool:
        with suppress(FileNotFoundError):
            return bool(self.key and self.stat())
        return False

    def is_dir(self) -> bool:
        page = self._request(lambda s3: s3.list_objects_v2(Bucket=self.bucket, Prefix=self._prefix, MaxKeys=1))
        listable.setdefault(self.bucket, self)
        return bool(page.get("Contents"))

    def exists(self) -> bool:
        return self.is_file() or self.is_dir()

    def listing(self, *, deep: bool) -> dict[str, Status | None]:
        """Map relative names to statuses: of all files below if `deep`, else of the children, with None for folders."""

        def read(s3: Any) -> dict[str, Status | None]:
            found: dict[str, Status | None] = {}
            scope = {"Bucket": self.bucket, "Prefix": self._prefix} | ({} if deep else {"Delimiter": "/"})
            for page in s3.get_paginator("list_objects_v2").paginate(**scope):
                found |= {folder["Prefix"][:-1]: None for folder in page.get("CommonPrefixes", ())}
                found |= {file["Key"]: _status(file["Size"], file) for file in page.get("Contents", ())}
            return found

        # Web consoles mark a folder with an empty object whose key ends in a slash.
        return {key.removeprefix(self._prefix): status for key, status in self._request(read).items() if key[-1] != "/"}

    def iterdir(self) -> Iterator["S3Path"]:
        return (self / name for name in self.listing(deep=False))

    def glob(self, pattern: str) -> Iterator["S3Path"]:
        """A pattern with a wildcard before its last part matches only files."""
        parts = pattern.split("/")
        literal = list(takewhile(lambda part: not set(part) & set("*?["), parts[:-1]))
        folder, rest = self / "/".join(literal) if literal else self, parts[len(literal) :]
        for name in folder.listing(deep=len(rest) > 1):
            if name.count("/") == len(rest) - 1 and all(map(fnmatchcase, name.split("/"), rest)):
                yield folder / name

    def read_bytes(self) -> bytes:
        return self._request(lambda s3: s3.get_object(Bucket=self.bucket, Key=self.key)["Body"].read())

    def read_range(self, offset: int, size: int) -> bytes:
        span = f"bytes={offset}-{offset + size - 1}"
        return self._request(lambda s3: s3.get_object(Bucket=self.bucket, Key=self.key, Range=span)["Body"].read())

    def open(self, mode: Literal["rb"]) -> io.BufferedReader:
        return io.BufferedReader(_Ranges(self), _READ_BYTES)

    def write_bytes(self, content: bytes, **conditions: str) -> None:
        """A condition that fails, such as IfNoneMatch="*", is a FileExistsError."""
        self._on_object("put_object", Body=content, **conditions)

    def refresh(self) -> None:
        """Update a small object's mtime, without bringing it back if it was deleted meanwhile."""
        stored = self._on_object("get_object")
        self.write_bytes(self._send(lambda _: stored["Body"].read()), IfMatch=stored["ETag"])

    def upload(self, file: Path) -> None:
        self._request(lambda s3: s3.upload_file(str(file), self.bucket, self.key))

    def download(self, file: Path) -> None:
        self._request(lambda s3: s3.download_file(self.bucket, self.key, str(file)))

    def unlink(self, missing_ok: bool = True) -> None:
        self._on_object("delete_object")

    def abort_uploads(self, spare: Callable[[str], bool]) -> None:
        """Abort the multipart uploads of killed writers, whose parts are invisible but are paid for."""

        def abort(s3: Any) -> None:
            for upload in s3.list_multipart_uploads(Bucket=self.bucket, Prefix=self._prefix).get("Uploads", ()):
                if not spare(upload["Key"].removeprefix(self._prefix)):
                    s3.abort_multipart_upload(Bucket=self.bucket, Key=upload["Key"], UploadId=upload["UploadId"])

        with suppress(UserError):  # many roles may not list uploads
            self._request(abort)

    @property
    def _prefix(self) -> str:
        return f"{self.key}/" if self.key else ""

    def _request[Result](self, send: Callable[[Any], Result]) -> Result:
        return retry(lambda: self._send(send), Fault, OUTAGE_WAITS_SECONDS if _retries_outages.is_set() else ())

    def _on_object(self, operation: str, **parameters: Any) -> Any:
        return self._request(lambda s3: getattr(s3, operation)(Bucket=self.bucket, Key=self.key, **parameters))

    def _send[Result](self, send: Callable[[Any], Result]) -> Result:
        from boto3.exceptions import Boto3Error
        from botocore.exceptions import BotoCoreError, ClientError
        from urllib3.exceptions import HTTPError

        try:
            with _creating_client:
                client = _client()
            result = send(client)
        # botocore lets through urllib3's errors in mid-body, and a RuntimeError for credentials that have expired.
        except (Boto3Error, BotoCoreError, ClientError, HTTPError, RuntimeError) as error:
            advice = "Check the store, the credentials and AWS_ENDPOINT_URL."
            outage = Fault(f"Could not reach {self}: {str(error).rstrip('.')}. {advice}")
            raise _permanent_error(self, error) or outage from None
        wait_out_outages()
        return result


def _permanent_error(path: S3Path, error: BaseException) -> Exception | None:
    """Translate an error that a retry cannot fix. Return None for one that may be temporary."""
    from botocore import exceptions

    if isinstance(error.__context__, exceptions.ClientError):  # a transfer wraps the store's answer
        error = error.__context__
    credentials = "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE."
    match error:
        case RuntimeError() if "credentials" not in str(error).lower():
            return error
        case exceptions.NoCredentialsError() | RuntimeError() if _retries_outages.is_set():
            _client.cache_clear()  # an instance's role failed to answer, and this client would never ask again
        case exceptions.NoCredentialsError() | exceptions.PartialCredentialsError():
            return UserError(f"There are no credentials for {path}. {credentials}")
        case exceptions.ProfileNotFound() | exceptions.ParamValidationError() | exceptions.SSOError():
            return UserError(f"Cannot use {path}: {' '.join(str(error).split())}")
    if not isinstance(error, exceptions.ClientError):
        return None
    code, status = error.response["Error"].get("Code"), error.response["ResponseMetadata"]["HTTPStatusCode"]
    if code in ("404", "NoSuchKey"):
        return FileNotFoundError(errno.ENOENT, "No such object", str(path))
    if code in ("PreconditionFailed", "ConditionalRequestConflict"):
        return FileExistsError(errno.EEXIST, "Another writer came first", str(path))
    if code == "NoSuchBucket":
        return UserError(f"There is no bucket `{path.bucket}`. Create it, or check its name and AWS_ENDPOINT_URL.")
    if status in (401, 403) or code == "ExpiredToken":
        return UserError(f"Access to {path} is refused ({code}). {credentials}")
    is_temporary = status >= 500 or status in (408, 429) or code in ("RequestTimeout", "NoSuchUpload")
    return None if is_temporary else UserError(f"The store refused a request for {path}: {error}")


@cache
def _client() -> Any:
    import boto3
    import botocore.session
    from botocore.config import Config

    core = botocore.session.get_session()
    session, config = boto3.session.Session(botocore_session=core), Config(max_pool_connections=64)
    try:
        client = session.client("s3", config=config)
    except ValueError as error:
        raise UserError(f"{error}. AWS_ENDPOINT_URL must start with http:// or https://.") from None
    # Over https, boto3 sends checksums as trailers, which several other stores reject. Our manifests have their own.
    is_aws = re.search(r"\.amazonaws\.com(\.cn)?$", urlsplit(client.meta.endpoint_url).hostname)
    if is_aws or _CHECKSUMS in core.get_scoped_config() or f"AWS_{_CHECKSUMS.upper()}" in os.environ:
        return client
    return session.client("s3", config=config.merge(Config(**{_CHECKSUMS: "when_required"})))


def _status(size: int, response: dict) -> Status:
    modified = int(response["LastModified"].timestamp()) * 10**9
    return Status(size, modified, modified, zlib.crc32(response.get("ETag", "").encode()))


class _Ranges(io.RawIOBase):
    """Each read is a request of its own, so a dropped connection costs one buffer and not the whole object."""

    def __init__(self, path: S3Path) -> None:
        self._path, self._size, self._position = path, path.stat().st_size, 0

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position

    def read(self, size: int = -1) -> bytes:
        left = self._size - self._position
        size = left if size < 0 else min(size, left)
        content = self._path.read_range(self._position, size) if size > 0 else b""
        self._position += len(content)
        return content

    readall = read  # the inherited one would make a request for every few kilobytes

    def readinto(self, buffer: Any) -> int:
        content = self.read(len(buffer))
        buffer[: len(content)] = content
        return len(content)
