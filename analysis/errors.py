"""The errors of the analysis functions and commands."""


class AnalysisError(ValueError):
    """The input gives no trustworthy result. The message names the cause and the fix."""


class CheckFailed(Exception):
    """A command's result is over a limit that the user set, as with `--fail-over`."""

    def __init__(self, message: str, result: str) -> None:
        super().__init__(message)
        self.result = result
