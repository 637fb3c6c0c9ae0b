import sys

from support import ROOT

# A script finds its neighbours because its folder is on the path.
sys.path.insert(0, str(ROOT / "examples"))
