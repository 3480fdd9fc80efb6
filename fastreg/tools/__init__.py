"""What acts on a whole model or machine: convert, explain, compare and check."""
