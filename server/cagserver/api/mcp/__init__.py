"""The Model Context Protocol, over HTTP at `/mcp` and over standard input for `cag mcp`.

The SDK is slow to import, so only `route` and `authorization` load with the server.
"""
