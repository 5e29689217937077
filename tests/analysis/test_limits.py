"""The limits of rows that cannot show what they seem to."""

from sweep.analysis.limits import Meets, check_limits
from tests.report.runs import point, report, save

LIMITS = {"p99_ttft_ms": 10_000}


def test_an_open_loop_that_never_had_to_sustain_its_rate_is_undecided_and_says_what_was_served(tmp_path):
    brief = point(request_rate=200.0, request_throughput=30.6, overloaded=False)
    text = report(tmp_path, [brief], limits=LIMITS)
    assert "served 30.6 of the 200 requests a second" in text and "(open loop): not known" in text
    assert check_limits(save(tmp_path, [brief]).points[0], LIMITS).answer is Meets.UNDECIDED


def test_a_rehearsals_few_requests_decide_its_limits(tmp_path):
    [row] = save(tmp_path, [point(completed=8, simulated=True)]).points
    assert [check_limits(row, {"p99_ttft_ms": ms}).answer for ms in (10_000, 1)] == [Meets.YES, Meets.NO]
