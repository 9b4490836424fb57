"""Memory and time estimates from a traced step."""
