# Plain SGD: no momentum and no decay unless you set them.
kind: sgd
weight_decay: 0.0
