"""A policy as one ONNX graph, from the raw observation to raw actions.

`description.py` and `runner.py` read and run an export, without torch. To see how one is written, start at `export.py`.
"""
