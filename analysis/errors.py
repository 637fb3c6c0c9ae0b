"""How an analysis declines to give a number."""


class AnalysisError(ValueError):
    """The input gives no trustworthy result. The message names the cause and the fix."""


class CheckFailed(Exception):
    """A command has its result, and that is over a limit which the user set."""

    def __init__(self, message: str, result: str) -> None:
        super().__init__(message)
        self.result = result
