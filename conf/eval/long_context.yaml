# Hides a code at five depths of prompts from 1,024 tokens up to the server's context, and asks for it.
kind: long_context
concurrency: 5
