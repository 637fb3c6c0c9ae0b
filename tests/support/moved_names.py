"""Makes a name of a framework's look moved, while the framework itself can still use it."""

import pkgutil
import sys
import types


def hide(monkeypatch, path):
    """`path` is "module:name" or "module:Class.name". Returns the list of our attempts to read it.

    A class's name is hidden on its instances.
    """
    holder, _, name = path.replace(":", ".").rpartition(".")
    owner, attempts = pkgutil.resolve_name(holder), []
    is_module = isinstance(owner, types.ModuleType)
    kind = owner if isinstance(owner, type) else type(owner)
    read = kind.__getattribute__

    def __getattribute__(self, wanted):
        if wanted == name and sys._getframe(1).f_globals["__name__"].startswith("steptally"):
            attempts.append(path)
            raise AttributeError(f"{holder} has no attribute {name!r}")
        return read(self, wanted)

    if is_module:
        hiding = type("Hiding", (kind,), {"__getattribute__": __getattribute__})
        monkeypatch.setattr(owner, "__class__", hiding)
    else:
        monkeypatch.setattr(kind, "__getattribute__", __getattribute__)
    return attempts
