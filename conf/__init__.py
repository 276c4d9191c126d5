"""The packaged presets."""
