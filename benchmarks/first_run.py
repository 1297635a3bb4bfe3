"""Times `make run` in a new clone with empty caches, for each git revision that is named.

python3 -m benchmarks.first_run HEAD a0dc91f
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parent.parent
CACHE_VARIABLES = ("UV_CACHE_DIR", "PIP_CACHE_DIR", "HYBRID_SEARCH_CACHE")


def measure_first_run(revision: str) -> tuple[float, float]:
    """Return the seconds that `make run` takes, and the gigabytes that it and its caches use."""
    with tempfile.TemporaryDirectory() as directory:
        clone = Path(directory, "clone")
        subprocess.run(["git", "clone", "--quiet", ROOT, clone], check=True)
        subprocess.run(["git", "checkout", "--quiet", revision], cwd=clone, check=True)
        caches = {variable: str(Path(directory, variable)) for variable in CACHE_VARIABLES}
        start_time = time.perf_counter()
        subprocess.run(
            ["make", "run"], cwd=clone, env=os.environ | caches, stdout=sys.stderr, check=True
        )
        seconds = time.perf_counter() - start_time
        kilobytes, _ = subprocess.check_output(["du", "-sk", directory], text=True).split(
            maxsplit=1
        )
    return seconds, int(kilobytes) * 1024 / 1e9


if __name__ == "__main__":
    for revision in sys.argv[1:]:
        seconds, gigabytes = measure_first_run(revision)
        print(f"{revision}: {seconds:.0f} s, {gigabytes:.1f} GB", flush=True)
