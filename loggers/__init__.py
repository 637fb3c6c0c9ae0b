"""The loggers that `loggers=` takes. docs/reference/loggers.md lists what else it accepts.

None of them imports its library before a run starts.
"""

from steptally.loggers.csv_file import CSV
from steptally.loggers.ml_diagnostics import MLDiagnostics
from steptally.loggers.ml_flow import MLflow
from steptally.loggers.tensor_board import TensorBoard
from steptally.loggers.weights_and_biases import WandB

__all__ = ["CSV", "MLDiagnostics", "MLflow", "TensorBoard", "WandB"]
