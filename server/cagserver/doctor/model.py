"""What `cag check` makes of the model and the documents, in counts that name no file or tenant."""

from cagserver.app.check import Check
from cagserver.app.choice import Choice
from cagserver.doctor.report import Finding
from cagserver.errors import CagError


def check_model(choice: Choice, checked: Check) -> Finding:
    try:
        choice.require_servable()
    except CagError as error:
        return Finding("FAIL", "model", str(error))
    room = f", KV for about {checked.kv_tokens:,} tokens" if checked.kv_token_bytes else ""
    seen = f"{checked.model} on the {checked.engine} engine, window {checked.window:,}{room}."
    # An estimate does not stop the start, which settles the matter.
    return Finding(
        "ok" if checked.kv_budget_bytes else "warn", "model", " ".join([seen, *checked.notes])
    )


def check_documents(checked: Check) -> Finding:
    served = [tenant for tenant in checked.tenants if tenant.mode]
    if not served:
        return Finding("skip", "documents", "None could be read. `cag check` says why.")
    files = sum(file.status == "loaded" for tenant in served for file in tenant.documents)
    resident = sum(tenant.mode == "full" for tenant in served)
    seen = (
        f"{files:,} loaded, {sum(tenant.tokens for tenant in served):,} tokens. "
        f"Corpora that would be resident: {resident} of {len(served)}."
    )
    if problems := sum(len(tenant.problems) for tenant in checked.tenants):
        return Finding("warn", "documents", f"{seen} Problems: {problems}; `cag check` lists them.")
    return Finding("ok", "documents", seen)
