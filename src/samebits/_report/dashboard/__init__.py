"""The dashboard: a static site made from records."""
