# The default: an all-to-all dispatches a token once to each rank that holds any of its experts.
dispatcher: alltoall
