"""Where images come from: named sets, the hub, and paths."""
