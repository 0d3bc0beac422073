"""Objects in MinIO or another S3 store."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, BinaryIO, cast
from urllib.parse import urlsplit

import urllib3
from minio import Minio, S3Error
from minio.error import MinioException
from minio.helpers import check_bucket_name

from histopick._utils.files import CHUNK_BYTES
from histopick.errors import DamagedError, DiskFullError, InputError, UnavailableError
from histopick_store.blobs.objects import LOST
from histopick_store.settings import StoreSettings

PART_BYTES = 8 * 2**20  # the client holds a few copies of one part in memory
MAX_PARTS = 10_000


class Bucket:
    def __init__(self, settings: StoreSettings) -> None:
        settings.require("s3_access_key", "s3_secret_key")
        url = urlsplit(settings.s3_endpoint or "")
        if url.scheme not in ("http", "https") or not url.netloc or url.path.strip("/"):
            raise InputError("HISTOPICK_S3_ENDPOINT must be a URL such as http://minio:9000.")
        try:
            check_bucket_name(settings.s3_bucket, strict=True)
        except ValueError as error:
            raise InputError(f"HISTOPICK_S3_BUCKET: {error}.") from None
        self.name = settings.s3_bucket
        self._client = Minio(
            endpoint=url.netloc,
            access_key=settings.s3_access_key,
            secret_key=settings.s3_secret_key,
            region=settings.s3_region,
            secure=url.scheme == "https",
            # The client's own defaults wait five minutes, five times.
            http_client=urllib3.PoolManager(
                maxsize=16,
                timeout=urllib3.Timeout(connect=5, read=settings.request_seconds),
                retries=urllib3.Retry(
                    total=4,
                    connect=1,
                    read=1,
                    backoff_factor=0.2,
                    status_forcelist=(500, 502, 503, 504),
                ),
            ),
        )

    def prepare(self) -> None:
        with _explained():
            if not self._client.bucket_exists(bucket_name=self.name):
                self._client.make_bucket(bucket_name=self.name)

    def check(self) -> None:
        with _explained():
            if not self._client.bucket_exists(bucket_name=self.name):
                raise UnavailableError("The bucket does not exist. Run `histopick admin migrate`.")

    def write(self, key: str, source: IO[bytes], size: int) -> None:
        with _explained():
            self._client.put_object(
                bucket_name=self.name,
                object_name=key,
                data=cast(BinaryIO, source),
                length=size,
                part_size=max(PART_BYTES, size // MAX_PARTS + 1),
                num_parallel_uploads=1,
            )

    def take(self, key: str, file: Path) -> None:
        with file.open("rb") as source:
            self.write(key, source, file.stat().st_size)

    def read(self, key: str, start: int, length: int) -> Iterator[bytes]:
        with _explained():
            response = self._client.get_object(
                bucket_name=self.name, object_name=key, offset=start, length=length
            )

        def chunks() -> Iterator[bytes]:
            with _explained(), response:
                yield from response.stream(CHUNK_BYTES)

        return chunks()

    def size(self, key: str) -> int | None:
        with suppress(DamagedError), _explained():
            return self._client.stat_object(bucket_name=self.name, object_name=key).size
        return None

    def delete(self, key: str) -> None:
        with _explained():
            self._client.remove_object(bucket_name=self.name, object_name=key)

    def path(self, key: str) -> None:
        return None


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except S3Error as error:
        if error.code == "XMinioStorageFull":
            raise DiskFullError("The blob store is full. Give it more space.") from error
        if error.code == "NoSuchKey":
            raise DamagedError(LOST) from error
        raise UnavailableError(
            f"The blob store refuses ({error.code}). Check the HISTOPICK_S3_* settings."
        ) from error
    except (MinioException, urllib3.exceptions.HTTPError) as error:
        raise UnavailableError("The blob store (HISTOPICK_S3_ENDPOINT) does not answer.") from error
