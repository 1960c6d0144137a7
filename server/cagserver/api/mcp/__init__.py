"""The Model Context Protocol, over HTTP at `/mcp` and over standard input for `cag mcp`.

The SDK is slow to import, so only `route`, `authorization` and `errors` load with the server.
"""
