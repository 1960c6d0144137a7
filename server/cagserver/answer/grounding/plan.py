"""What grounding will do for one request, decided before its prompt is composed."""

from dataclasses import dataclass, replace

from cagserver.answer.grounding.intent import Intent, intent_of
from cagserver.prompt.question import Question
from cagserver.settings import GroundingChoice, TenantOptions


@dataclass(frozen=True)
class Plan:
    level: GroundingChoice
    intent: Intent
    reads_results: bool = False
    """The answer may rest on a tool's result, which the documents cannot back."""

    @classmethod
    def of(cls, question: Question, options: TenantOptions) -> "Plan":
        level = question.grounding or options.grounding
        # JSON must not be altered, and the rest of a sentence cannot be judged or replaced.
        if question.is_constrained or question.is_prefilled:
            return cls("off", "question")
        if question.has_new_results:
            return cls("on" if level == "strict" else level, "question", reads_results=True)
        intent = intent_of(question)
        # A task's reply is not checked, so a caller who is held to strict could get any text.
        if intent == "task" and question.grounding == "strict":
            intent = "question"
        return cls(level, intent, level != "strict" and question.has_used_tools)

    @property
    def may_decline(self) -> bool:
        return self.level != "off" and self.intent == "question" and not self.reads_results

    @property
    def corrects_history(self) -> bool:
        """A rewrite would bring back an outdated figure as surely as a question."""
        return self.level != "off" and self.intent != "task" and not self.reads_results

    def by_retrieval(self) -> "Plan":
        """A model that has not read all the documents can only make an overview up."""
        return replace(self, intent="question") if self.intent == "overview" else self
