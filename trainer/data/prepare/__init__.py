"""`meshmoe prepare`: tokenises files of text or conversations into a corpus, without torch.

Start with `run`, which drives these stages:

1. `inputs` finds and opens the files. `readers`, `json_stream` and `tables` yield their rows,
   `fields` and `image_fields` choose what to read from a row, and `batches` groups the rows.
2. `encode` tokenises each batch in a worker process. A conversation is normalised by
   `conversations`, rendered by `template`, labelled by `turns` and tokenised by `chat`.
   `image_rows` finds its images, and `image_files` checks them.
3. `output` writes the shards, and `report` describes the result.
"""
