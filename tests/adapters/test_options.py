import inspect

import pytest

from steptally.adapters import jax, lightning, torch, transformers


@pytest.mark.parametrize("adapter", [jax, torch, transformers], ids=lambda module: module.__name__)
def test_every_tally_takes_the_same_options_with_the_same_defaults(adapter):
    """Each spells them out, for editors and for LightningCLI."""
    expected = inspect.signature(lightning.Tally).parameters
    found = inspect.signature(adapter.Tally).parameters
    assert {name: found.get(name) for name in expected} == dict(expected)
