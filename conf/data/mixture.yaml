# Several sources, each with a path and a weight, under `data.sources.NAME`.
kind: mixture
tokenizer: null
