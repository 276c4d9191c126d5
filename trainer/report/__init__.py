"""`meshmoe report`: compares runs on one self-contained HTML page.

runs.py finds and reads the runs, figures.py draws them with Plotly, and page.py fills in page.html.
"""
