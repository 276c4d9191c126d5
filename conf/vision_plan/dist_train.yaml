# The vision encoder runs on ranks of its own: the last `world_size` of the job's.
kind: dist_train
