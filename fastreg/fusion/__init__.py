"""One matcher (matcher.py) and its two users: Sequential (layers.py) and the compile backend (graph.py)."""
