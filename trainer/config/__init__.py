"""Typed, serialisable settings, a file a group. The string under a field is its manual entry."""
