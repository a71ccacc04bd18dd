import os

# The interpreter multiplies many small tiles, which threads only slow down.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import pytest
from hypothesis import settings

pytest.register_assert_rewrite("tests.support", "tests.passes.cases")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
