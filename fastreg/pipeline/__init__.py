"""The training pipeline behind `fastreg train` and `fastreg ablate`: data, models, recipes, the loop and its plots."""
