"""`scripts/gpu-check`: is the engine right on this card, and how fast is it?"""
