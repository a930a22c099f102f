"""Reads a still image as a viewer shows it: upright, in sRGB, and over white."""

import io
from pathlib import Path

import numpy as np
from PIL import Image, ImageCms, ImageOps

from splitreel.media import Frames
from splitreel.media.probe import unreadable

STILL_SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".avif", ".heic", ".heif"}
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "AVIF", "GIF")
ERRORS = (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError, ImageCms.PyCMSError)


def image_kind(path: Path) -> tuple[str, bool]:
    """Gives Pillow's name for the format, and whether the image is animated. A JPEG's further pictures are previews."""
    try:
        with Image.open(path, formats=FORMATS) as image:
            return str(image.format), image.format not in ("MPO", "TIFF") and getattr(image, "is_animated", False)
    except Image.UnidentifiedImageError as error:
        raise unreadable(path, f"it is damaged, or is none of {', '.join(FORMATS)}") from error
    except ERRORS as error:
        raise unreadable(path, error) from error


def read_still(path: Path, width: int, height: int) -> Frames:
    """Gives one frame, scaled to cover the size and cropped at the centre."""
    try:
        with Image.open(path, formats=FORMATS) as stored:
            image = ImageOps.exif_transpose(stored)
        picture = _in_srgb(image)
        if image.has_transparency_data:
            white = Image.new("RGB", image.size, "white")
            picture = Image.composite(picture, white, image.convert("RGBA").getchannel("A"))
    except ERRORS as error:
        raise unreadable(path, error) from error
    return np.array(ImageOps.fit(picture, (width, height), Image.Resampling.BICUBIC))[None]


def _in_srgb(image: Image.Image) -> Image.Image:
    embedded = image.info.get("icc_profile")
    if image.mode in ("I", "F"):
        raise ValueError("32-bit samples have no stated white: save it with 8 or 16 bits")
    if image.mode.startswith("I;16"):  # Pillow would clip these at 255.
        image = Image.fromarray(np.round(np.asarray(image) / 257).astype(np.uint8))
    if not embedded:
        return image.convert("RGB")
    profile = ImageCms.ImageCmsProfile(io.BytesIO(embedded))
    mode = {"GRAY": "L", "CMYK": "CMYK"}.get(profile.profile.xcolor_space.strip(), "RGB")
    transform = ImageCms.buildTransform(profile, ImageCms.createProfile("sRGB"), mode, "RGB")
    return transform.apply(image.convert(mode))
