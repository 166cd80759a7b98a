"""Operations that work cell by cell."""
