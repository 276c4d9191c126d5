# Direct preference optimisation, on pairs of a chosen and a rejected answer.
kind: dpo
