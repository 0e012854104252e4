"""The formulas, free of any memory layout."""
