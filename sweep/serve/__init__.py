"""A server's life on one node. Nothing here needs Ray."""
