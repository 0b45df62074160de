"""Adjusts the objects that mkdocstrings renders in the API reference."""

from pkgutil import resolve_name
from typing import Any

import griffe


class ReferenceExtension(griffe.Extension):
    def on_attribute(self, *, attr: griffe.Attribute, **kwargs: Any) -> None:
        """Show only a default as the value of `attr`, and remove the labels that repeat that it is an attribute."""
        if "instance-attribute" in attr.labels and "class-attribute" not in attr.labels:
            attr.value = None  # The expression that `__init__` assigns.
        elif isinstance(call := attr.value, griffe.ExprCall) and str(call.function) == "field":
            keywords = {each.name: each.value for each in call.arguments if isinstance(each, griffe.ExprKeyword)}
            attr.value = keywords.get("default")
        attr.labels -= {"class-attribute", "instance-attribute", "module-attribute"}

    def on_class(self, *, cls: griffe.Class, **kwargs: Any) -> None:
        """Hide the members of `Draft` that only the engine uses."""
        if cls.path == "sendledger.messages.validation.Draft":
            for name in cls.members.keys() - {"id"}:
                cls.del_member(name)

    def on_function(self, *, func: griffe.Function, **kwargs: Any) -> None:
        """Replace each default of `func` that names a numeric or string constant with the constant's value."""
        for parameter in func.parameters:
            if isinstance(name := parameter.default, griffe.ExprName) and name.canonical_path.startswith("sendledger."):
                value = resolve_name(name.canonical_path)
                if isinstance(value, int | float | str):
                    parameter.default = repr(value)
