"""Charts, HTML, Markdown and exports."""
