"""Shared-prefix attention: Triton's kernels, the CPU's, and their plain twin.

`plan.py` says what they take. Nothing here imports the rest of cagserver, as it also runs inside
vLLM, whose environment may lack our other dependencies.
"""
