"""`meshmoe prepare`: tokenises files of text or conversations into a corpus, without torch.

Start with `run`, which drives these stages:

1. `inputs` finds and opens the files, with `remote` for URLs and `hub_dataset` for `--dataset`.
   `parts` divides them among tasks, `slices` cuts a large one, and `recipe` digests it all.
2. `readers`, `json_stream` and `tables` yield the rows, `fields` and `image_fields` choose what to
   read from a row, and `batches` groups the rows. `documents` passes them through the next stages.
3. `encode` tokenises each batch in a worker process. A conversation is normalised by
   `conversations`, rendered by `template`, labelled by `turns` and tokenised by `chat`.
   `image_rows` finds its images, and `image_files` checks them.
4. `output` writes the shards to a `folder`, and `progress` records them. `assemble` writes the
   manifest, and `report` describes the result.
"""
