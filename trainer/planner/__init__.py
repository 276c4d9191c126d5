"""The planner: estimates the memory and speed of parallel layouts, and chooses one.

`probe` finds out about the model and the machine, `cost` turns that into one layout's peak memory
and step time, and `search` ranks the layouts. `auto.py` does this for `parallel=auto`, and
`trainer/cli/plan.py` for `meshmoe plan`. Start reading at `cost/profile.py`.
"""
