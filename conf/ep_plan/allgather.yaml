# Every rank gathers all tokens, and a reduce-scatter adds up the results.
dispatcher: allgather
