"""Our threads' work does not hold a program up, and leaves its settings as they were."""

import gc
import sys

from tl_trace.processes.threads import giving_way


def test_no_full_collection_starts_while_we_work():
    before, generations = (gc.get_threshold(), sys.getswitchinterval()), []
    gc.callbacks.append(lambda phase, facts: generations.append(facts["generation"]))
    try:
        with giving_way(), giving_way():
            kept = [[] for _ in range(len(gc.get_objects()) + 200_000)]
            seen = set(generations)
    finally:
        gc.callbacks.pop()
    assert kept and seen == {0, 1} and (gc.get_threshold(), sys.getswitchinterval()) == before
