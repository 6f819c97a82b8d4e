"""What `model` and `locate` found, in words and as a page."""
