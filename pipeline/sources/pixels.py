"""Decode an image in any common format, and make the square RGB crop that the paper trains on."""

import errno
import io
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
from PIL import ExifTags, Image, PngImagePlugin, UnidentifiedImageError

from infra.errors import Fault
from infra.storage.files import Location
from infra.storage.s3 import S3Path

# The format is detected from the content. Pillow supports more formats, but some of them run external programs.
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "AVIF", "JPEG2000")
MAX_ASPECT_RATIO = 200
_STORAGE_FAULTS = (errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.ENOTCONN, errno.ESHUTDOWN)
_EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY  # colour profiles and editor metadata can exceed 1 MiB


class Unreadable(Exception):
    """An image cannot be read. The message names the file and the reason."""


@contextmanager
def open_image(file: Location | str, content: bytes | None = None) -> Iterator[Image.Image]:
    """Open an image, reading only its header. A decoding error inside the block also raises `Unreadable`.

    If `content` is given, `file` is used only in messages.
    """
    with reading(file):
        content = file.read_bytes() if isinstance(file, S3Path) else content
        with Image.open(str(file) if content is None else io.BytesIO(content), formats=FORMATS) as image:
            if max(image.size) > MAX_ASPECT_RATIO * min(image.size):
                raise ValueError(f"one side is over {MAX_ASPECT_RATIO} times the other")
            if image.mode == "F" or (image.mode, image.format) == ("I", "TIFF"):
                raise ValueError("its pixels are floating-point, signed or of 32 bits, with no known range")
            yield image


@contextmanager
def reading(file: Location | str) -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError:
        raise Unreadable(f"{file} (not an image in a supported format)") from None
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        if getattr(error, "errno", None) in _STORAGE_FAULTS:  # the image may be intact, so it must not be skipped
            raise Fault(f"Could not read {file}: {error}.") from None
        raise Unreadable(f"{file} ({getattr(error, 'strerror', None) or error})") from None


def to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white
        image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:  # `convert` would expose the colours under the transparent pixels
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _apply_exif_orientation(image: Image.Image) -> Image.Image:
    """Apply the EXIF orientation. Pillow's exif_transpose also rewrites the EXIF, which fails for some cameras."""
    image.load()  # this already rotates a TIFF and drops its orientation tag
    with suppress(SyntaxError, ValueError, LookupError, TypeError, struct.error):
        return image.transpose(_EXIF_TRANSPOSES[image.getexif()[ExifTags.Base.Orientation]])
    return image


def centre_crop(image: Image.Image, size: int, *, upright: bool = True) -> np.ndarray:
    """Crop as ADM does, to uint8 (size, size, 3): halve by box filter while possible, resize bicubically, then crop."""
    image = to_rgb(_apply_exif_orientation(image) if upright else image)
    while min(image.size) >= 2 * size:
        image = image.resize((image.width // 2, image.height // 2), Image.Resampling.BOX)
    scale = size / min(image.size)
    image = image.resize((round(image.width * scale), round(image.height * scale)), Image.Resampling.BICUBIC)
    left, top = (image.width - size) // 2, (image.height - size) // 2
    return np.asarray(image)[top : top + size, left : left + size]
