"""Ctrl-C at a chosen point."""

import gc
import itertools
import sys


def interrupted_at(line, function, *args):
    """Raises KeyboardInterrupt before that many lines have run, in any frame. True if it did."""
    return _interrupted("line", line, sys.gettrace, sys.settrace, function, args)


def interrupted_after(call, function, *args):
    """The same as that call of a builtin returns, which is where Python looks for signals."""
    return _interrupted("c_return", call, sys.getprofile, sys.setprofile, function, args)


def _interrupted(kind, index, get_hook, set_hook, function, args):
    seen = itertools.count()

    def hook(frame, event, _):
        if event == kind and next(seen) == index:
            raise KeyboardInterrupt
        return hook

    before = get_hook()
    gc.disable()  # an exception in a finalizer would be swallowed
    set_hook(hook)
    try:
        function(*args)
    except KeyboardInterrupt:
        return True
    finally:
        set_hook(before)
        gc.enable()
    return False
