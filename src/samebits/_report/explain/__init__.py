"""What `explain` found, in words and as a page."""
