"""Writing a drafter as a stock checkpoint, for other engines."""
