"""HTML in which text stays text."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from html import escape


class Markup(str):
    """HTML that is safe as it stands. Any other string is escaped on its way into an element."""


Content = str | Iterable["Content"] | None


def tag(name: str, *content: Content, **attributes: object) -> Markup:
    """`name` may end in classes, as in `div.card`. An attribute's `_` stands for `-`."""
    name, *classes = name.split(".")
    written = ""
    for key, value in {"class": " ".join(classes) or None, **attributes}.items():
        if value is not None:
            text = f"{value:.2f}" if isinstance(value, float) else str(value)
            written += f' {key.replace("_", "-")}="{escape(text)}"'
    return Markup(f"<{name}{written}>{''.join(_parts(content))}</{name}>")


def _parts(content: Content) -> Iterator[str]:
    if isinstance(content, str):
        yield content if isinstance(content, Markup) else escape(content, quote=False)
    else:
        for item in content or ():
            yield from _parts(item)
