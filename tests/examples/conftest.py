import functools
import sys

import pytest

from support import ROOT

# A script finds its neighbours because its folder is on the path.
sys.path.insert(0, str(ROOT / "examples"))


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    from support.fine_tunes import write_folders

    write_folders(root := tmp_path_factory.mktemp("fine-tunes"))
    return root


@pytest.fixture(scope="session")
def flags(folders):
    """For a family, the flags that choose its saved pipeline and its data."""
    from support.fine_tunes import flags_for

    return functools.partial(flags_for, folders)
