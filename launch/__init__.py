"""How ranks come to exist and are asked to stop. Internal: names may change."""
