# The default: fused AdamW.
kind: adamw
