"""A further plugin for vLLM, which notes the groups that each step reads together."""

import json
import os


def register():
    from cagserver.engines.vllm.plugin.sharing import CpuSharing

    plan_step = CpuSharing.plan_if_faster

    def noting(self, step, capturing):
        plan, groups = plan_step(self, step, capturing), {}
        for *_, end, stop in plan.shared.entries.tolist() if plan.shared else ():
            groups[stop] = end
        noted = {"requests": step.num_reqs, "widest": step.max_query_len}
        with open(os.environ["SPY_NOTES"], "a") as notes:  # noqa: PTH123
            print(
                json.dumps({**noted, "prefixes": sorted(filter(None, groups.values()))}), file=notes
            )
        return plan

    CpuSharing.plan_if_faster = noting
