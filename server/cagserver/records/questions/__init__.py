"""What was asked, answered and rated. Nothing here says who asked, or in which conversation.

A *reply* is one time that a question was answered. Replies with the same words share one
*exchange*, so that a cache hit adds only a small row.

Each function takes the connection of a transaction.
"""
