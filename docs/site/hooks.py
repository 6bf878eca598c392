"""Adapts the pages and docstrings, which are written to be read in the repository, to the site."""

import re

import griffe


def on_page_markdown(markdown, **_):
    """Keep only the text of a link that leaves docs/, since the site has no such file."""
    return re.sub(r"\[([^\]]+)\]\(\.\./[^)]+\)", r"\1", markdown)


class ContextManagers(griffe.Extension):
    """Shows what a caller gets from a `@contextmanager`, in place of its generator's `Iterator`."""

    def on_function_instance(self, *, func, **_):
        decorators = [each.callable_path for each in func.decorators]
        if "contextlib.contextmanager" in decorators and hasattr(func.returns, "slice"):
            func.returns = f"ContextManager[{func.returns.slice}]"


class ExampleSections(griffe.Extension):
    """Shows a docstring's `Example:` as code. Griffe does that only under `Examples:`."""

    def on_instance(self, *, obj, **_):
        if obj.docstring:
            obj.docstring.value = re.sub(r"(?m)^Example:$", "Examples:", obj.docstring.value)


class InstanceAttributes(griffe.Extension):
    """Hides the expression that `__init__` assigns, as in `id = next(_ids)`. Defaults stay."""

    def on_attribute_instance(self, *, attr, agent, **_):
        if agent.current.is_function:
            attr.value = None
