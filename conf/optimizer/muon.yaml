# Muon for the layers' matrices, and AdamW for the rest.
kind: muon
momentum: 0.95
