"""Every op against stock torch, on inputs and through interfaces that the groups of `fastreg bench` leave out."""
