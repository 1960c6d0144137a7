"""When records end: with their age, with their tenant, and with the words that they quote.

A cag.toml that was cut short may still parse. So what it no longer has is hidden at once, and is
erased only after some days.
"""
