import types

import pytest

from support.devices import AsyncDevice


@pytest.fixture
def device(monkeypatch):
    """A simulated device, whose host is also the one that the host's clock shows."""
    device = AsyncDevice()
    clock = types.SimpleNamespace(perf_counter=lambda: 100 + device.host)
    monkeypatch.setattr("steptally.callbacks.timing.clock.time", clock)
    return device
