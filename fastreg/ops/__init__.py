"""Each op is declared once, as an `Op`. Its autograd Function and its `torch.library` forms follow from that."""
