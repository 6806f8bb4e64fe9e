"""`pytest -p tests.at_once` prints each failure as it happens, in case the run is cut short."""

import os


def pytest_runtest_logreport(report):
    if report.failed and "PYTEST_XDIST_WORKER" not in os.environ:
        print(f"\nFAILED {report.nodeid}\n{report.longreprtext}\n", flush=True)
