"""What acts on a whole model or machine: convert, explain, compare, tune and check."""
