"""Which of people's words may be kept, and for how long."""

from dataclasses import dataclass

from cagserver.auth.principals import Principal
from cagserver.auth.tenants import Tenant
from cagserver.cache.patterns import may_cache
from cagserver.prompt.question import CacheControl, Question


@dataclass(frozen=True)
class Privacy:
    """How long questions and answers are kept. 0 where they are not."""

    record_days: float
    cache_seconds: float


def privacy(principal: Principal) -> Privacy:
    options = principal.current_tenant("public").settings
    return Privacy(options.days_recorded, options.cache_ttl)


async def records_a_bypass(
    tenant: Tenant, question: Question, control: CacheControl, is_public: bool
) -> bool:
    """Only if it passed the caches by for no other reason than that they are off."""
    options = tenant.settings
    if options.cache_ttl or control.no_store or not options.days_recorded:
        return False
    return await may_cache(options, question, tenant.gate_for(is_public).threads)


async def may_keep(principal: Principal, text: str) -> bool:
    """What `cache_never` keeps out of a question, it keeps out of a comment or a chat too."""
    tenant = principal.current_tenant("public")
    options = tenant.settings.model_copy(update={"cache_allow": ()})
    threads = tenant.gate_for(principal.role == "public").threads
    return await may_cache(options, Question(text), threads)
