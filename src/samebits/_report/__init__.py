"""Every sentence and page: the terminal, Markdown, exports and the dashboard."""
