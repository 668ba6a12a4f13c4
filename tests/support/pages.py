"""The manual's pages, as programs."""

import re


def code_of(page, language="python"):
    """A block in the language "py" needs an extra."""
    return "".join(re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S))
