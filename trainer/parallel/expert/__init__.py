"""Dispatchers: how tokens reach experts that live on other ranks."""
