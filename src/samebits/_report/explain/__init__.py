"""Reports what `explain` found, in words and as a page."""
