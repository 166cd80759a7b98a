"""Operations that move entries and leave their values alone."""
