# Distillation from the frozen model in `objective.teacher`.
kind: distill
