"""Ctrl-C at a chosen line."""

import gc
import itertools
import sys


def interrupted_at(line, function, *args):
    """Raises KeyboardInterrupt before that many lines have run, in any frame. True if it did."""
    lines = itertools.count()

    def trace(frame, event, _):
        if event == "line" and next(lines) == line:
            raise KeyboardInterrupt
        return trace

    before = sys.gettrace()
    gc.disable()  # an exception in a finalizer would be swallowed
    sys.settrace(trace)
    try:
        function(*args)
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(before)
        gc.enable()
    return False
