# Asks for tool calls, streamed and not. Each must name a tool that was offered, and fit its schema.
# `data` is a file of your own chat requests, in place of the bundled ones.
kind: tool_calls
concurrency: 16
