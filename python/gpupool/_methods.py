"""Puts the native module's methods in the place of the generated Python ones."""

import inspect
import sys
from types import ModuleType

import gpupool


def install(native: ModuleType) -> None:
    api = sys.modules["gpupool._api"]
    for index, owner, name in native.methods():
        public = getattr(gpupool, owner)
        generated = getattr(api, owner + "Base", None) or getattr(api, owner)
        original = vars(generated)[name]
        # The interpreter's quickest call wants a method of the object's very class.
        home = public if getattr(public, name) is original else generated
        if isinstance(original, property):
            getter = native.method(index, home, "")
            setattr(home, name, property(getter, doc=original.__doc__))
        else:
            doc = f"{name}({_parameters(original)})\n--\n\n{original.__doc__ or ''}"
            setattr(home, name, native.method(index, home, doc))


def _parameters(function: object) -> str:
    """Spells them as `inspect.signature` reads them from the docstring of a built-in."""
    assert callable(function)
    _self, *rest = inspect.signature(function).parameters.values()
    return ", ".join(["$self", "/", *(str(p.replace(annotation=p.empty)) for p in rest)])
