"""Operations along an axis: sums, statistics and sorting."""
