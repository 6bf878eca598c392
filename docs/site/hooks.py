"""Adapts the pages and docstrings, which are written to be read in the repository, to the site."""

import re

import griffe


def on_page_markdown(markdown, **_):
    """Keep only the text of a link that leaves docs/, since the site has no such file."""
    return re.sub(r"\[([^\]]+)\]\(\.\./[^)]+\)", r"\1", markdown)


class ExampleSections(griffe.Extension):
    """Shows a docstring's `Example:` as code. Griffe does that only under `Examples:`."""

    def on_instance(self, *, obj, **_):
        if obj.docstring:
            obj.docstring.value = re.sub(r"(?m)^Example:$", "Examples:", obj.docstring.value)
