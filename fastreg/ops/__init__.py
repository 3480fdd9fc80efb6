"""One file per op: its plain-torch reference, its autograd Function and its torch.library op."""
