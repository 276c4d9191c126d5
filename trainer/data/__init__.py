"""Turns the data that a config names into each rank's micro-batches.

Sample i of a run is a pure function of the seed and i. So there is no iterator state to save, and
every layout and every resume sees the same data. Read the modules in the order that data flows:

- `sources` opens each path as `tokens.Tokens`, through `text`, `token_files` or `prepared`.
- `remote` stands in for a path that is a URL. It reads `ranges` through a `block_cache`, which
  `read_ahead` fills on `background` threads and a `fetcher` process.
- `corpus` splits each source into training and evaluation `samples`.
- `images` indexes a prepared corpus's images, and `pixels` turns one into patches.
- `mixture` interleaves the sources by weight.
- `loader` hands a data-parallel rank its slice of each global batch.

`prepare/` is the `meshmoe prepare` command, which tokenises a corpus ahead of training.
"""
