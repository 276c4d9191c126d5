"""The mixture-of-experts layer: a router, its losses, and stacked experts."""
