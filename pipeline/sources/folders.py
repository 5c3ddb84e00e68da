"""Images that are files of their own."""

from contextlib import AbstractContextManager

from PIL import Image

from infra.storage.files import locate
from pipeline.sources.pixels import open_image
from pipeline.sources.source import Source


class FolderSource(Source):
    @property
    def has_cheap_headers(self) -> bool:
        return not self.is_remote

    def open(self, index: int) -> AbstractContextManager[Image.Image]:
        return open_image(locate(self.location) / self.entries[index].name)
