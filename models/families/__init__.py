"""The Hugging Face families: each is settings of the one decoder, and a map of names. No torch."""
