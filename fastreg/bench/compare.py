"""Goes once tests/fusion imports this name from fastreg.tools.compare."""

from fastreg.tools.compare import BorrowedMasks as BorrowedMasks
