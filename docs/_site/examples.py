"""A docstring's one example is headed "Example:", and griffe shows only "Examples:" as code."""

from typing import Any

import griffe


class ExampleAsCode(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring is not None:
            obj.docstring.value = obj.docstring.value.replace("\nExample:\n", "\nExamples:\n")
