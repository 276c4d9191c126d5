"""`meshmoe prepare`: files of rows, to a corpus of tokens. No torch."""
