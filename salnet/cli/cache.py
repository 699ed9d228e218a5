"""`salnet cache`."""

import math
import shutil
from argparse import Namespace

from salnet.utils.files import check_writable, get_cache_directory
from salnet.utils.storage import evict_entries, get_cache_limit


def main(arguments: Namespace) -> int:
    """Print the cache's size and limit, or empty it if `arguments.clear` is set."""
    directory = get_cache_directory()
    demo_directories = list(directory.glob("demo/" + 8 * "[0-9a-f]"))
    size = evict_entries(directory, math.inf, math.inf)  # only measures
    size += sum(path.stat().st_size for demo in demo_directories for path in demo.rglob("*"))
    if arguments.clear and size:
        check_writable(directory / "probe")
        evict_entries(directory, -1, math.inf)
        for demo in demo_directories:
            shutil.rmtree(demo)
    suffix = "removed" if arguments.clear else f"of at most {get_cache_limit() / 1e9:g} GB"
    print(f"{directory}: {size / 1e6:.1f} MB {suffix}")
    return 0
