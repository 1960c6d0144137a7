import time

from cagserver.cache.stores.protocol import Record


def record(key, tenant="a", kind="answer", life=60, began=None, tally=None):
    now = time.time()
    return Record(tenant, kind, f"s:{key}", key.encode(), now + life, began or now, tally)
