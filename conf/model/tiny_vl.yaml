# `tiny` with a vision encoder, for images that `prepare` has cut into patches of 4 x 4 pixels.
defaults:
  - tiny
vision:
  num_layers: 2
  patch_size: 4
  deepstack_layers: [0]
