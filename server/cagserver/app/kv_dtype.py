"""Whether vLLM keeps KV in fp8, which holds twice the tokens. `cag check` and a start both ask."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Self

from cagserver.app.choice import Choice
from cagserver.app.sizing import estimate_kv
from cagserver.corpus.planning import plan
from cagserver.engines.vllm.launch import flag_value
from cagserver.errors import CagError
from cagserver.settings import ModeChoice, Settings

Wishes = Mapping[str, tuple[ModeChoice, int]]
"""Each tenant's mode and the tokens of its corpus."""

_FLAG = "--kv-cache-dtype"
_FIRST_WITH_FP8 = (8, 0)
"""vLLM has no attention backend that reads fp8 KV on a card before Ampere."""


@dataclass(frozen=True)
class Capacities:
    """The tokens that KV memory holds in either dtype."""

    window: int
    model: int
    fp8: int

    def resident_only_in_fp8(self, wishes: Wishes) -> list[str]:
        without, within = (plan(wishes, self.window, each) for each in (self.model, self.fp8))
        return [n for n in wishes if (without[n].mode, within[n].mode) == ("retrieval", "full")]


@dataclass(frozen=True)
class KvDtype:
    name: str | None = "model"
    """None for an attached vLLM, which its own operator has set."""
    reason: str = ""
    """Why it is not the model's own dtype."""
    arguments: tuple[str, ...] = ()
    is_automatic: bool = False
    """Nobody asked for fp8, so a start that fails with it is tried again without."""
    failure: str | None = None
    in_reserve: Capacities | None = None
    """The estimate by which `auto` did without fp8, and by which it would choose at a restart."""

    @classmethod
    def after_failure(cls, error: CagError) -> Self:
        return cls(
            failure="vLLM did not start with fp8 KV, so KV memory holds half as much. "
            f'Set kv_dtype = "model" to skip the attempt. {error}'
        )

    @property
    def is_fp8(self) -> bool:
        return (self.name or "").startswith("fp8")

    @property
    def summary(self) -> str:
        return f"KV is kept in {self.name}, {self.reason}."

    def advice(self, wishes: Wishes, capacity: int) -> dict[str, str]:
        """For each tenant that retrieval answers, and whose corpus fp8 would keep resident."""
        if (estimate := self.in_reserve) is None:
            return {}
        measured = Capacities(estimate.window, capacity, 2 * capacity)
        if not (names := measured.resident_only_in_fp8(wishes)):
            return {}
        # Where the estimate is too hopeful, a restart alone would choose as before.
        is_enough = estimate.resident_only_in_fp8(wishes)
        step = "A restart" if is_enough else 'A restart with kv_dtype = "fp8"'
        text = f"The corpus is too large for 16-bit KV. {step} would keep it resident, in fp8."
        return dict.fromkeys(names, text)


def choose_kv_dtype(choice: Choice, settings: Settings, wishes: Callable[[], Wishes]) -> KvDtype:
    """`wishes` counts every corpus, so it is called only where its answer matters."""
    is_ours = choice.engine == "vllm" and not settings.vllm_url
    stated = flag_value(settings.vllm_args, _FLAG) if is_ours else None
    if settings.kv_dtype == "fp8" and stated is None:
        _require_fp8(choice, settings)
        return KvDtype("fp8", "as kv_dtype asks", (_FLAG, "fp8"))
    if not is_ours:
        return KvDtype(None) if settings.vllm_url else KvDtype()
    if stated and stated != "auto":
        return KvDtype(stated, "as vllm_args asks")
    if choice.shape.fp8_kv:
        return KvDtype("fp8", "as the model's checkpoint asks")
    # The backends that vLLM picks for fp8 do not compute in float32.
    suits = choice.card and not _is_too_old(choice) and choice.value_bytes == 2
    if settings.kv_dtype == "model" or stated is not None or not suits:
        return KvDtype()
    plain, fp8 = (estimate_kv(choice, settings, fp8=each) for each in (False, True))
    if not plain.token_bytes:
        return KvDtype()
    capacities = Capacities(choice.shape.window, plain.tokens, fp8.tokens)
    if not (gained := len(capacities.resident_only_in_fp8(wishes()))):
        return KvDtype(in_reserve=capacities)
    corpora = "a corpus" if gained == 1 else f"{gained} corpora"
    reason = f"to keep {corpora} resident that 16-bit KV has no room for"
    return KvDtype("fp8", reason, (_FLAG, "fp8"), is_automatic=True)


def _require_fp8(choice: Choice, settings: Settings) -> None:
    if settings.vllm_url:
        fix = f"Start the attached vLLM with {_FLAG} fp8"
    elif choice.engine != "vllm":
        fix = "The embedded engine has no fp8 KV. Use --engine vllm"
    elif _is_too_old(choice):
        fix = "vLLM has no fp8 KV on a card before Ampere. Use a newer one"
    else:
        return
    conjunction = "and" if settings.vllm_url else "or"
    raise CagError(f'kv_dtype = "fp8" cannot apply. {fix}, {conjunction} leave kv_dtype unset.')


def _is_too_old(choice: Choice) -> bool:
    capability = choice.card.compute_capability if choice.card else None
    return capability is not None and capability < _FIRST_WITH_FP8
