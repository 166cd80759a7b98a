"""The product over entries."""
