"""vLLM as an engine: started and supervised by us, or attached to by URL."""

from cagserver.engines.vllm.engine import VllmEngine
from cagserver.engines.vllm.launch import VllmOptions, find_vllm

__all__ = ["VllmEngine", "VllmOptions", "find_vllm"]
