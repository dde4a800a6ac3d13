"""Building SVG as a tree, so that text stays text."""

from __future__ import annotations

import unicodedata
from importlib.resources import files
from xml.etree.ElementTree import Element, SubElement, tostring

from workbench.views.render.wording import printable

_ADVANCE = 0.602
"""Of a monospace character, per pixel of font size."""


def canvas(kind: str, width: float, height: float, margin: float = 12) -> Element:
    across, down = round(width + 2 * margin), round(height + 2 * margin)
    attributes = {"viewBox": f"{-margin} {-margin} {across} {down}", "class": f"wb-picture {kind}"}
    namespace = "http://www.w3.org/2000/svg"
    return Element("svg", attributes, xmlns=namespace, width=str(across), height=str(down))


def add(parent: Element, tag: str, kind: str = "", text: str = "", **attributes: object) -> Element:
    """`kind` is its class. An underscore in an attribute's name stands for a hyphen."""
    own = {"class": kind} if kind else {}
    for name, value in attributes.items():
        if isinstance(value, float):
            own[name.replace("_", "-")] = f"{value:.1f}".removesuffix(".0")
        elif value is not None:
            own[name.replace("_", "-")] = printable(str(value))
    element = SubElement(parent, tag, own)
    element.text = printable(text)
    return element


def text_width(text: str, font_size: float) -> float:
    if text.isascii():
        return len(printable(text)) * font_size * _ADVANCE
    columns = (2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in printable(text))
    return sum(columns) * font_size * _ADVANCE


def markup(root: Element) -> str:
    """For a page that has `picture.css`."""
    return tostring(root, encoding="unicode")


def standalone_markup(root: Element) -> str:
    """As an image it sees only whether the page is light or dark, so it brings its own paper."""
    root.set("class", f"{root.get('class')} wb-standalone")
    SubElement(root, "style").text = picture_css()
    return markup(root)


def picture_css() -> str:
    return files(__package__).joinpath("picture.css").read_text("utf-8")
