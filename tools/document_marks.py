"""An extension of griffe for `mkdocs build`, which reads source and so cannot see a mark's options.

A mark gets its signature and the arguments in its docstring when it is imported.
"""

import inspect
from typing import Any

import griffe


class Marks(griffe.Extension):
    def on_function_instance(self, *, func: griffe.Function, **_: Any) -> None:
        if func.parent is None or func.parent.path != "placement._marks":
            return
        mark = griffe.dynamic_import(func.path)
        func.docstring = griffe.Docstring(mark.__doc__, parent=func, parser="google")
        func.parameters = griffe.Parameters(*map(_parameter, _parameters_of(mark)))


def _parameters_of(mark: Any) -> list[inspect.Parameter]:
    return list(inspect.signature(mark).parameters.values())


def _parameter(given: inspect.Parameter) -> griffe.Parameter:
    kind = griffe.ParameterKind[given.kind.name.lower()]
    annotation = "Any"
    if given.annotation is not given.empty:
        annotation = inspect.formatannotation(given.annotation).replace("collections.abc.", "")
    return griffe.Parameter(
        given.name, annotation=annotation, kind=kind, default=repr(given.default)
    )
