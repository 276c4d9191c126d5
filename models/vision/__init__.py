"""The vision encoder, its inputs, and how its features and positions enter the decoder."""
