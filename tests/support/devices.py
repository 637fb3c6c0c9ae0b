"""Simulated time, and a simulated device that runs behind the host."""


class VirtualTime:
    def __init__(self):
        self.now = 100.0

    def __call__(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds


class AsyncDevice:
    """A queue of work, and a Clock for it. Queueing costs the host nothing."""

    blocking = False

    def __init__(self):
        self.host = 0.0
        self.free_at = 0.0
        self.waits = 0

    def host_work(self, seconds):
        self.host += seconds

    def launch(self, seconds):
        self.free_at = max(self.free_at, self.host) + seconds

    def synchronize(self):
        self.wait(self.mark())

    def mark(self):
        return max(self.free_at, self.host)

    def elapsed(self, start, end):
        return end - start if end <= self.host else None

    def wait(self, mark):
        self.waits += 1
        self.host = max(self.host, mark)


class LateScalar:
    """A value on its way from the device. Reading it early would stall a real host."""

    def __init__(self, device, value):
        self.device, self.value, self.ready_at = device, value, device.mark()

    def __float__(self):
        assert self.device.host >= self.ready_at, "read before the device had finished"
        return float(self.value)
