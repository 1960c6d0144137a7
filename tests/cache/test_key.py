from cagserver.cache.key import serving_digest
from cagserver.settings import TenantOptions


def test_answers_stored_by_0_2_0_are_out_of_scope():
    """They may hold a model's reasoning and its tags. The digest is what that release computes."""
    options = TenantOptions(instructions="i", focus_tokens=1, retrieval_tokens=500, max_tokens=3)
    assert serving_digest(("w", "e", ""), options, "full") != "72086d276dff3a06ae508cfac3df5dba"
