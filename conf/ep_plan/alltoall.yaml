# The default: a token travels once to each rank that holds any of its experts.
dispatcher: alltoall
