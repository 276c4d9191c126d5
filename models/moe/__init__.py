"""The mixture-of-experts layer. Read it in this order.

layer.py       the layer: route, dispatch, compute, combine
router.py      scores, routing weights and the auxiliary losses (with top_k.py and aux_loss.py)
dispatcher.py  how tokens reach experts; those that cross ranks are in trainer/parallel/expert/
backends.py    how a rank's local experts are computed
"""
