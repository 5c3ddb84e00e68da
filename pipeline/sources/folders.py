"""Read images that are stored as individual files."""

from contextlib import AbstractContextManager

from PIL import Image

from infra.storage.files import locate
from pipeline.sources.pixels import open_image, reading
from pipeline.sources.source import Source


class FolderSource(Source):
    @property
    def has_cheap_headers(self) -> bool:
        return not self.is_remote

    def read(self, index: int) -> bytes:
        with reading(self.title(index)):
            return (locate(self.location) / self.entries[index].name).read_bytes()

    def open(self, index: int, content: bytes | None = None) -> AbstractContextManager[Image.Image]:
        return open_image(locate(self.location) / self.entries[index].name, content)
