"""The run is in a process of its own, or its flags would depend on what other tests compiled."""

import json
import os
import subprocess
import sys
from pathlib import Path

from support import ROOT


def test_a_loop_and_its_resume(assert_golden):
    settings = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"}
    path = os.pathsep.join(filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, **settings, "PYTHONPATH": path}
    script = Path(__file__).with_name("jax_run.py")
    subprocess.run([sys.executable, script], env=environment, check=True, timeout=300)
    assert_golden("jax", *json.loads(Path("attempts.json").read_text()))
