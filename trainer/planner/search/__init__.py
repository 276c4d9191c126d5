"""The search for a layout.

`choice.py` defines a candidate, `space.py` lists the valid ones and `best_first.py` ranks them by
the cost model. `ranking.py` keeps those that fit, and `advice.py` says what to do if none does.
`vision_space.py` and `vision.py` list and rank the layouts of a vision encoder beside those.
"""
