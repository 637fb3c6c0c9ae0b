"""With `--devices`, Lightning runs the script again for each further process, once `fit` begins.

So whatever the first process has written by then, the others can read.
"""

from __future__ import annotations

import os
from argparse import Namespace

RANK = int(os.environ.get("LOCAL_RANK", 0))


def starts_afresh(args: Namespace) -> bool:
    """Whether this process makes what the others, and a resumed run, find in `--out`."""
    return RANK == 0 and not args.resume
