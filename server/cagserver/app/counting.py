"""The size of the prompt that a question would make. No model runs, and nothing is recorded."""

from cagserver.answer.compose import Room, compose
from cagserver.answer.grounding.plan import Plan
from cagserver.app.queries import in_turn
from cagserver.app.service import Service
from cagserver.auth.principals import Principal
from cagserver.errors import ContextTooLong
from cagserver.prompt.question import Question


async def count_tokens(service: Service, principal: Principal, question: Question) -> int:
    tenant, parts = principal.current_tenant(), service.running()
    edition, template = parts.loaders.of(tenant).serving(), parts.runtime.template
    room, plan = Room.of(edition, parts.runtime.residency), Plan.of(question, tenant.settings)

    def count() -> int:
        resident = len(edition.prefix.token_ids)
        try:
            prompt = compose(edition, question, template, room, plan, probe=[])
        except ContextTooLong:
            # A client counts in order to learn this. There is no prompt, so its texts stand in.
            texts = [message.text for message in question.messages()]
            texts += map("".join, question.tools.offered if question.tools else ())
            return resident + sum(template.count_tokens(texts))
        return len(prompt.prefix.token_ids) + len(prompt.suffix)

    return await in_turn(principal, count)
