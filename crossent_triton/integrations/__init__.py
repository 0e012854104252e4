"""One short file for each other trainer. None is imported until it is asked for, and none is a dependency."""
