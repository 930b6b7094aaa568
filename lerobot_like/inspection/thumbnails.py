"""Small copies of frames, for the page and for the contact sheet."""

import base64
import io

import numpy as np
from PIL import Image, ImageDraw

PER_ROW = 6

_WIDTH = 160
_HEIGHT = 120
_LABEL_HEIGHT = 14


def thumbnail(frame: np.ndarray) -> Image.Image:
    height, width, _ = frame.shape
    scale = min(_WIDTH / width, _HEIGHT / height)
    return Image.fromarray(frame).resize((max(1, round(width * scale)), max(1, round(height * scale))))


def base64_jpeg(frame: np.ndarray) -> str:
    file = io.BytesIO()
    thumbnail(frame).save(file, "JPEG", quality=75, optimize=True)
    return base64.b64encode(file.getvalue()).decode()


def contact_sheet(rows: dict[str, list[Image.Image]]) -> Image.Image:
    """Return a grid of thumbnails, with each row under its label."""
    cell_width = _WIDTH + 2
    cell_height = _HEIGHT + _LABEL_HEIGHT + 2
    sheet = Image.new("RGB", (cell_width * PER_ROW, cell_height * len(rows)), "white")
    for row, (label, images) in enumerate(rows.items()):
        ImageDraw.Draw(sheet).text((2, row * cell_height + 1), label, fill="black")
        for column, image in enumerate(images):
            sheet.paste(image, (column * cell_width, row * cell_height + _LABEL_HEIGHT))
    return sheet
