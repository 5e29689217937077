"""Makes prompts, streams them to a server, and computes metrics from the replies."""
