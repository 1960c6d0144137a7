"""vLLM as an engine: started and supervised by us, or attached to by URL.

This file imports nothing, as `plugin/` runs inside vLLM, which may lack our dependencies.
"""
