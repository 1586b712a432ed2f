import pytest

from tests.e2e.pgbench import Report

COUNTS = "number of transactions actually processed: 12\nnumber of failed transactions: 1 (7.692%)\n"
ABORTED = "pgbench: error: Run was aborted; the above results are incomplete.\n"


def test_an_aborted_client_is_a_failed_transaction_too():
    errors = (
        "pgbench: error: client 3 script 0 aborted in command 3 query 0: FATAL:  terminating connection\n"
        "pgbench: error: client 1 aborted in command 0 (SQL) of script 0; perhaps the backend died\n"
    )
    assert Report.parse(COUNTS) == Report(committed=12, failed=1, aborted=0)
    assert Report.parse(errors + COUNTS + ABORTED) == Report(committed=12, failed=3, aborted=2)


@pytest.mark.parametrize("output", ["", "pgbench: error: connection failed\n", COUNTS + ABORTED])
def test_output_that_is_not_understood_never_counts_as_clean(output):
    with pytest.raises(AssertionError):
        Report.parse(output)
