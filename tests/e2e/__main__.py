"""`make e2e`: pytest, inside the outer namespaces."""

import sys

from tests.e2e.host.outer import run_inside

# A test starts a whole stack, so hand them out one at a time.
_DEFAULTS = ["-o", "testpaths=tests/e2e", "--timeout=1500", "--maxschedchunk=1", "-rxX", "-v"]

run_inside([sys.executable, "-m", "pytest", *_DEFAULTS, *sys.argv[1:]])
