"""`meshmoe report`: runs on one HTML page."""
