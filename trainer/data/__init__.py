"""Data. Sample i of a run is a pure function of the seed and i."""
