import pytest

from steptally import ConfigError
from steptally.loggers import check_loggers, connect
from steptally.rows import Report


def test_the_progress_line_has_step_loss_step_time_and_rate():
    lines = []
    (deliver,) = connect(check_loggers("console"), lines.append).values()
    deliver(Report(1200, 1199, {"loss": 0.25, "step_time": 0.5, "samples_per_second": 64.0}))
    deliver(Report(1, 0, {"samples": 4}))
    assert lines == ["step 1,200 | loss 0.25 | step time 0.500 s | 64.0 samples/s", "step 1"]


@pytest.mark.parametrize("logger", ["consol", 3, [None], dict])
def test_something_that_is_no_logger_is_refused(logger):
    with pytest.raises(ConfigError, match="not a logger"):
        check_loggers(logger)
