"""The manual's pages, as programs."""

import re


def code_of(page):
    return "".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.S))
