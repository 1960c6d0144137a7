"""The HTTP door: OpenAI's routes, the operator's routes and the web page."""
