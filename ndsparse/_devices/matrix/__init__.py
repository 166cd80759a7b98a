"""One matrix whose rows, operands and results are spread over devices and processes."""
