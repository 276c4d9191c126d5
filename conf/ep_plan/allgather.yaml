# Every rank all-gathers all tokens, and a reduce-scatter combines the results.
dispatcher: allgather
