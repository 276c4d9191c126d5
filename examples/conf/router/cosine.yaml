_target_: cosine_router.CosineRouter
sharpness: 8.0 # not a key of meshmoe's, so it goes to the constructor
