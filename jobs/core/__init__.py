"""Values and pure rules. Nothing here reaches a server."""
