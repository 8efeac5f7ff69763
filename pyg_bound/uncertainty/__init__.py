"""How uncertain each node's belief is, and why."""
