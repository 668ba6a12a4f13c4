"""A griffe extension for the API reference. Docstrings are plain text, with code in backticks."""

import re

import griffe

#: Code, which stays as it is, or a character that Markdown would read as markup.
_MARKUP = re.compile(r"(`[^`]*`)|[<\[\]*_]")


class PlainDocstrings(griffe.Extension):
    """Keep "<get>" from vanishing as a tag, and "[@REVISION][/FILE]" from being a broken link."""

    def on_object(self, *, obj: griffe.Object, **_: object) -> None:
        if obj.docstring is not None:
            obj.docstring.value = _MARKUP.sub(_escaped, obj.docstring.value)


def _escaped(match: re.Match[str]) -> str:
    return match[1] or ("&lt;" if match[0] == "<" else "\\" + match[0])
