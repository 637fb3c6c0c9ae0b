"""Hides a warning of Lightning's that a budget makes untrue."""

import warnings

_UNSET_EPOCHS = "`max_epochs` was not set"


def hide_unset_epochs_warning() -> None:
    """Hide Lightning's warning that it will train 1000 epochs, which a budget makes untrue."""
    warnings.filterwarnings("ignore", message=_UNSET_EPOCHS)


def show_unset_epochs_warning() -> None:
    for entry in list(warnings.filters):
        if entry[0] == "ignore" and getattr(entry[1], "pattern", None) == _UNSET_EPOCHS:
            warnings.filters.remove(entry)  # type: ignore[attr-defined]
