# `alltoall` in chunks, with the transfers running beside the experts.
dispatcher: mc2
