"""Pictures of text, for the OCR models."""

import numpy as np

WORDS = "water wheel river stone bridge channel power station morning harvest invoice number total garden market letter"


def draw_page(width: int, height: int, lines: int, most_words: int, seed: int | None = None) -> np.ndarray:
    from PIL import Image, ImageDraw, ImageFont

    rng = np.random.default_rng(width + height if seed is None else seed)
    page = Image.new("RGB", (width, height), "white")
    for line in range(lines):
        words = rng.choice(WORDS.split(), rng.integers((most_words + 1) // 2, most_words + 1))
        font = ImageFont.load_default(int(rng.integers(24, 33)))
        ImageDraw.Draw(page).text((40, height * (line + 1) // (lines + 2)), " ".join(words), "black", font)
    return np.asarray(page)


def draw_line(width: int, height: int) -> np.ndarray:
    """One line, in shades of grey."""
    from PIL import Image, ImageDraw, ImageFont

    line = Image.new("L", (width, height), "white")
    ImageDraw.Draw(line).text((40, height // 8), WORDS, "black", ImageFont.load_default(height // 2))
    return np.asarray(line)
