import time

from cagserver.cache.stores.protocol import Record


def record(key, tenant="a", kind="answer", life=60, began=None, tally=None):
    expires, began = time.time() + life, began or time.monotonic()
    return Record(tenant, kind, f"s:{key}", key.encode(), expires, began, tally)
