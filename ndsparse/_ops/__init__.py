"""Operations on sparse arrays, each written once for both formats."""
