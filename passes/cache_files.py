"""Where tl_trace keeps what later runs can use again."""

import os
from pathlib import Path

import tilelang


def cache_file(name: str) -> Path | None:
    """Its path beside TileLang's cache, or None while that is turned off. The folder may not exist yet."""
    if not tilelang.env.is_cache_enabled():
        return None
    return Path(tilelang.env.TILELANG_CACHE_DIR.split(os.pathsep)[0], "tl_trace", name)
