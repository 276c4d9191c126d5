# The default. Language modelling: the cross-entropy of each labelled token.
kind: lm
