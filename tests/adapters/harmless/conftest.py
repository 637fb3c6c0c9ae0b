import functools
import signal

import pytest

from support import children
from support.scripts import trained


@pytest.fixture(scope="session")
def fork_server():
    with children.server():
        yield


@functools.cache
def _bare_weights(kind):
    return trained(kind, bare=True).weights()


@pytest.fixture
def bare_weights(kind):
    """Of the same script with no Tally."""
    return _bare_weights(kind)


@pytest.fixture(autouse=True)
def ctrl_c_works():
    """Lightning ignores SIGINT after one, and so does a shell's background job."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)
