# `alltoall` in chunks, which overlaps communication with the experts' GEMMs.
dispatcher: mc2
