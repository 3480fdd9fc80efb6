"""The pipeline behind `fastreg train` and the commands that use or tune a run: data, models, recipes and the loop."""

from fastreg.pipeline.saved import load

__all__ = ["load"]
