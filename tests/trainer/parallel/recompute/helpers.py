"""The unit in which the tests count saved activations."""

ACTIVATION = 24 * 16 * 32 * 4  # the bytes of one [B, S, H]
